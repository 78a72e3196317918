# Writes values.csv with R's survey package. Run it from this folder.
# The rows of r_survey/population.csv serve as a stratified sample of households.
library(survey)

people <- read.csv("../r_survey/population.csv")
plain <- svydesign(~household, strata = ~region, weights = ~own_weight, data = people)
raked <- calibrate(plain, ~ female + old, c(5000, 2600, 2100), calfun = "raking", epsilon = 1e-12)

statistics <- function(design, df) {
  quantile <- function(p, design) svyquantile(~y, design, p, qrule = "math", df = df)
  means <- svyby(~y, ~old, design, svymean, covmat = TRUE)
  fit <- svyglm(y ~ measure + old, design)
  totals <- svytotal(~ y + measure, design)
  found <- list(
    median = quantile(0.5, design),
    "low among the old" = quantile(0.25, subset(design, old == 1)),
    ratio = svyratio(~y, ~measure, design),
    gap = svycontrast(means, c(-1, 1)),
    slope = svycontrast(fit, c(0, 1, 0)),
    curved = svycontrast(totals, quote(log(y) * sqrt(measure)))
  )
  data.frame(
    outcome = names(found),
    estimate = sapply(found, function(x) as.vector(coef(x))),
    standard_error = sapply(found, function(x) as.vector(SE(x)))
  )
}

rows <- NULL
for (method in c("plain", "raked")) {
  design <- get(method)
  domains <- list(all = design, "female=0" = subset(design, female == 0), "female=1" = subset(design, female == 1))
  for (domain in names(domains)) {
    rows <- rbind(rows, cbind(method, domain, statistics(domains[[domain]], degf(plain))))
  }
}
write.csv(format(rows, digits = 12, justify = "none", trim = TRUE), "values.csv", row.names = FALSE, quote = FALSE)
