# Makes this folder's CSV files with R's survey package: Rscript make.R
# The samples are made up. Each has a third of its regions' households, or for JK1 of them all.
suppressMessages(library(survey))
options(survey.replicates.mse = TRUE)
set.seed(1)

homes <- data.frame(household = 1:72, region = rep(1:6, c(6, 9, 12, 15, 12, 18)))
people <- homes[rep(1:72, sample(2:4, 72, TRUE)), ]
people$row <- seq_len(nrow(people)) - 1
people$female <- rbinom(nrow(people), 1, 0.5)
people$old <- rbinom(nrow(people), 1, 0.4)
people$y <- round(10 + 3 * people$old + people$region + rnorm(nrow(people), 0, 2), 2)
people$responded <- rbinom(nrow(people), 1, 0.6 + 0.2 * people$female)
margins <- list(xtabs(~female, people), xtabs(~old, people))

draw <- function(strata, take) {
  chosen <- lapply(split(homes, strata), function(h) {
    data.frame(household = sample(h$household, take(nrow(h))), stratum = h$region[1], all = nrow(h))
  })
  s <- merge(people, do.call(rbind, chosen))
  s <- s[order(s$row), ]
  s$base <- s$all / take(s$all)
  s
}
raked <- function(design) {
  rake(design, list(~female, ~old), margins, control = list(maxit = 1000, epsilon = 1e-13))
}
# Weighting classes, from each replicate's own totals of those asked, and then raking.
adjusted <- function(design) {
  w <- cbind(weights(design, "sampling"), weights(design, "analysis"))
  s <- design$variables
  w <- w * s$responded * (rowsum(w, s$female) / rowsum(w * s$responded, s$female))[s$female + 1, ]
  raked(svrepdesign(data = s, weights = w[, 1], repweights = w[, -1], type = "other",
                    scale = design$scale, rscales = design$rscales))
}

samples <- values <- NULL
record <- function(name, s, design, methods) {
  samples <<- rbind(samples, data.frame(design = name, s[c("row", "stratum", "base")]))
  for (method in names(methods)) for (estimand in c("mean", "total")) {
    # Balanced sets agree on a total's variance, but not on that of anything nonlinear.
    if (!startsWith(name, "JK") && estimand == "mean") next
    fit <- (if (estimand == "mean") svymean else svytotal)(~y, methods[[method]](design))
    values <<- rbind(values, data.frame(design = name, method, estimand, estimate = coef(fit),
                                        standard_error = SE(fit), degrees_of_freedom = degf(design)))
  }
}
replicated <- function(s, type, ..., fpc = NULL) {
  strata <- if (type == "JK1") NULL else ~stratum
  as.svrepdesign(svydesign(~household, strata = strata, weights = ~base, fpc = fpc, data = s), type, ...)
}

for (type in c("JKn", "JK1")) {
  s <- draw(if (type == "JKn") homes$region else 1, function(all) all / 3)
  record(paste(type, "corrected"), s, replicated(s, type, fpc = ~all), list(plain = identity, raked = raked))
  record(type, s, replicated(s, type), list(plain = identity, raked = raked, adjusted = adjusted))
}
s <- draw(homes$region, function(all) 2)
record("BRR", s, replicated(s, "BRR"), list(plain = identity))
record("Fay", s, replicated(s, "Fay", fay.rho = 0.3), list(plain = identity))

# Fay and Train's factors, from R's own Hadamard matrix, in one loop through the households.
s <- draw(1, function(all) 24)
rows <- 2 * hadamard(27)[2:25, ] - 1
factors <- 1 + (rows - rows[c(2:24, 1), ]) * 2^-1.5
record("SDR", s, svrepdesign(data = s, weights = ~base, type = "successive-difference",
                             repweights = s$base * factors[match(s$household, unique(s$household)), ]),
       list(plain = identity))

write.csv(people, "population.csv", row.names = FALSE, quote = FALSE)
write.csv(samples, "samples.csv", row.names = FALSE, quote = FALSE)
write.csv(values, "values.csv", row.names = FALSE, quote = FALSE)
