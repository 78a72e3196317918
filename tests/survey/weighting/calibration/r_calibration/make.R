# Makes this folder's CSV files with R's survey and sampling packages: Rscript make.R
# The population is made up, and the sample is a simple random sample of whole households.
suppressMessages({library(survey); library(sampling)})
set.seed(2)

homes <- data.frame(household = 1:150, size = sample(1:4, 150, TRUE),
                    region = sample(c("north", "south", "west"), 150, TRUE))
people <- homes[rep(1:150, homes$size), ]
n <- nrow(people)
people$row <- seq_len(n) - 1
people$female <- rbinom(n, 1, 0.5)
people$rooms <- rpois(n, 3) + 1
people$income <- round(exp(rnorm(n, 10 + 0.1 * people$rooms, 0.4)))
people$y <- round(10 + 3 * people$female + people$rooms^2 / 4 + people$income / 1e4 + rnorm(n), 2)

s <- people[people$household %in% sample(150, 60), ]
s$homes <- 150
design <- svydesign(~household, fpc = ~homes, data = s)
d <- weights(design)

calibrated <- function(formula, ...) {
  totals <- colSums(model.matrix(formula, people))
  calibrate(design, formula, totals, epsilon = 1e-11, maxit = 500, ...)
}
both <- ~region + female + rooms + income
designs <- list(
  linear = calibrated(both, calfun = "linear"),
  raking = calibrated(both, calfun = "raking"),
  logit = calibrated(both, calfun = "logit", bounds = c(0.5, 1.8)),
  linear_bounded = calibrated(both, calfun = "linear", bounds = c(0.75, 1.3)),
  raking_bounded = calibrated(both, calfun = "raking", bounds = c(0.75, 1.3)),
  tight = calibrated(both, calfun = "linear", bounds = c(0.85, 1.2)),
  totals_alone = calibrated(~rooms + income, calfun = "linear"),
  nested = calibrated(~region * female + rooms, calfun = "raking"),
  linear_households = calibrated(both, calfun = "linear", aggregate.stage = 1),
  raking_households = calibrated(both, calfun = "raking", aggregate.stage = 1),
  logit_households = calibrated(both, calfun = "logit", bounds = c(0.3, 2.5), aggregate.stage = 1)
)
values <- do.call(rbind, lapply(names(designs), function(name) {
  found <- list(mean = svymean(~y, designs[[name]]), total = svytotal(~y, designs[[name]]))
  data.frame(method = name, estimand = names(found), estimate = sapply(found, coef),
             standard_error = sapply(found, SE))
}))

# y stands in for rooms. gencalib gives weights only.
x <- ~region + rooms
instrumented <- function(method, ...) {
  d * gencalib(model.matrix(x, s), model.matrix(~region + y, s), d,
               colSums(model.matrix(x, people)), method = method, ...)
}
weights <- data.frame(row = s$row, lapply(designs, weights),
                      linear_instruments = instrumented("linear"),
                      raking_instruments = instrumented("raking"),
                      logit_instruments = instrumented("logit", bounds = c(0.4, 2.5)))

write.csv(people[names(people) != "row"], "population.csv", row.names = FALSE, quote = FALSE)
write.csv(signif(weights, 10), "weights.csv", row.names = FALSE, quote = FALSE)
write.csv(values, "values.csv", row.names = FALSE, quote = FALSE)
