# Makes this folder's CSV files with R's survey package: Rscript make.R
# The population is made up. R works out the probabilities and draws the three stages itself.
suppressMessages(library(survey))
set.seed(2)

counties <- data.frame(county = 1:14, region = rep(c("north", "south"), each = 7),
                       homes = sample(5:9, 14, TRUE))
homes <- counties[rep(1:14, counties$homes), ]
homes$household <- seq_len(nrow(homes))
homes$size <- sample(1:5, nrow(homes), TRUE)
homes$rooms <- sample(3:6, nrow(homes), TRUE)
people <- homes[rep(homes$household, homes$size), ]
people$row <- seq_len(nrow(people)) - 1
people$female <- rbinom(nrow(people), 1, 0.5)
people$y <- round(people$county / 3 + people$rooms + 2 * people$female + rnorm(nrow(people)), 2)

# `take` rows of each group, by systematic sampling in a random order.
stage <- function(units, group, take, size, name) {
  do.call(rbind, lapply(split(units, units[[group]]), function(u) {
    u <- u[sample(nrow(u)), ]
    measure <- if (is.null(size)) rep(1, nrow(u)) else u[[size]]
    u[[name]] <- min(take, nrow(u)) * measure / sum(measure)
    stopifnot(u[[name]] <= 1)
    u[diff(floor(runif(1) + c(0, cumsum(u[[name]])))) > 0, ]
  }))
}

samples <- values <- NULL
for (kind in c("srs", "pps")) {
  pps <- kind == "pps"
  s <- stage(counties, "region", 4, if (pps) "homes", "p1")
  s <- stage(merge(s, homes), "county", 3, if (pps) "rooms", "p2")
  s <- stage(merge(s, people), "household", 2, NULL, "p3")
  s <- s[order(s$row), ]
  design <- svydesign(~county + household + row, strata = ~region, fpc = ~p1 + p2 + p3, data = s,
                      pps = if (pps) "brewer" else FALSE)
  raked <- calibrate(design, ~region + female, colSums(model.matrix(~region + female, people)),
                     calfun = "raking", epsilon = 1e-13)
  samples <- rbind(samples, data.frame(kind, s[c("county", "household", "row")],
                                       weight = signif(weights(design), 11)))
  for (method in c("full", "raked")) for (estimand in c("mean", "total")) {
    fit <- (if (estimand == "mean") svymean else svytotal)(~y, if (method == "full") design else raked)
    values <- rbind(values, data.frame(kind, method, estimand, estimate = c(coef(fit)),
                                       standard_error = c(SE(fit))))
  }
}
write.csv(people, "population.csv", row.names = FALSE, quote = FALSE)
write.csv(samples, "samples.csv", row.names = FALSE, quote = FALSE)
write.csv(values, "values.csv", row.names = FALSE, quote = FALSE)
