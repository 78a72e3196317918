# The work that against_survey.py times, in R's survey. Arguments: a folder, and a job for its files.
# It prints the CPU seconds, which leave out reading, and saves its results to be compared.
suppressMessages({ library(survey); library(rpart) })
arguments <- commandArgs(trailingOnly = TRUE)
setwd(arguments[1])
people <- read.csv("sample.csv", stringsAsFactors = TRUE)
controls <- read.csv("totals.csv")

margins <- unique(controls$variable[controls$level != ""])
amounts <- controls$variable[controls$level == ""]
tables <- lapply(margins, function(name) {
  own <- controls[controls$variable == name, ]
  own <- own[match(levels(people[[name]]), own$level), ]
  setNames(data.frame(own$level, own$total), c(name, "Freq"))
})
# In the order of model.matrix: the size, each margin less its first level, and then the amounts.
population <- c(sum(tables[[1]]$Freq), unlist(lapply(tables, function(table) table$Freq[-1])),
                controls$total[controls$level == ""])
calibrated <- function(design, ...) {
  calibrate(design, reformulate(c(margins, amounts)), population, calfun = "raking",
            compress = FALSE, ...)
}

replicate_weights <- function(type, way, ...) {
  design <- svydesign(~psu, strata = ~stratum, weights = ~base, data = people)
  design <- switch(type,
    jackknife = as.svrepdesign(design, "JKn", mse = TRUE),
    bootstrap = as.svrepdesign(design, "subbootstrap", replicates = 200))
  design <- switch(way,
    rake = rake(design, lapply(margins, reformulate), tables, compress = FALSE,
                control = list(maxit = 100, epsilon = 1e-7)),  # as calibrate's default
    calibrate = calibrated(design),
    bounded = calibrated(design, bounds = as.numeric(c(...))))
  list(SE(svymean(~spending, design)), weights(design, "sampling"), weights(design, "analysis"))
}

# The agency study. An adjustment takes those who were asked, their weights and who responded.
FRAME <- c("region", "urban", "rooms")
SCREENED <- c(FRAME, "age_group", "female", "kids")

scaled <- function(s, w, responded) responded * w * sum(w) / sum(w * responded)

by_class <- function(w, responded, class, fewest = 0, largest = Inf) {
  class <- as.integer(factor(class))
  repeat {  # the smallest weak class joins its neighbour
    sums <- rowsum(cbind(responded, w, w * responded), class)
    weak <- which(sums[, 1] < fewest | sums[, 2] > largest * sums[, 3])
    if (!length(weak) || nrow(sums) == 1) break
    class <- class - (class >= max(weak[which.min(sums[weak, 1])], 2))
  }
  responded * w * (sums[, 2] / sums[, 3])[class]
}

by_area <- function(s, w, responded) {
  by_class(w, responded, interaction(s$rooms, s$region, s$urban), 30, 2)
}

by_tree <- function(s, w, responded) {
  tree <- rpart(reformulate(SCREENED, "interviewed"), s, w, method = "anova", cp = 0.003,
                minbucket = 30, xval = 0, maxcompete = 0, maxsurrogate = 0)
  by_class(w, responded, tree$where, 20, 2)
}

propensities <- function(s, w, responded, names) {
  x <- model.matrix(reformulate(names), s)
  glm.fit(x, responded, w / mean(w), family = quasibinomial())$fitted.values
}

by_logistic <- function(s, w, responded) {
  inverse <- responded * w / propensities(s, w, responded, FRAME)
  inverse * sum(w) / sum(inverse)
}

by_quintile <- function(s, w, responded) {
  p <- round(propensities(s, w, responded, SCREENED), 12)
  by_class(w, responded, ((rank(p) - 0.5) * 5) %/% length(p))
}

# A weight is 0 from where its person drops out.
adjusted <- function(s, w, screener, interview) {
  asked <- w > 0
  w[asked] <- screener(s[asked, ], w[asked], s$screened[asked]) * s$eligible[asked]
  asked <- w > 0
  w[asked] <- interview(s[asked, ], w[asked], s$interviewed[asked])
  w
}

design_of <- function(s, w) {
  s$w <- w
  svydesign(~county, strata = ~region, weights = ~w, data = s[w > 0, ])
}

trimmed <- function(s, w) {
  for (region in levels(s$region)) {  # trimWeights has no groups
    own <- w > 0 & s$region == region
    part <- svydesign(~1, weights = w[own], data = s[own, "region", drop = FALSE])
    w[own] <- weights(trimWeights(part, upper = 3 * median(w[own]), strict = TRUE))
  }
  w
}

capped <- function(design) {
  w <- weights(design, "sampling")
  calibrated(design, bounds = list(lower = 0, upper = 4.5 * median(w) / w))
}

estimates <- function(design) {
  found <- list(svymean(~ spending + uninsured, design), svytotal(~ spending + uninsured, design))
  c(t(sapply(found, coef)), t(sapply(found, SE)))
}

agency <- function(s) {
  plain <- design_of(s, adjusted(s, s$base, scaled, scaled))
  production <- design_of(s, trimmed(s, adjusted(s, s$base, by_area, by_tree)))
  w <- adjusted(s, s$base, by_logistic, by_quintile)
  propensity <- design_of(s, w)
  # survey cannot repeat a model's fit in replicates, so a loop makes the weights that it calibrates.
  group <- as.integer(factor(s$county)) %% 16
  repeated <- sapply(0:15, function(left_out) {
    adjusted(s, s$base * (group != left_out) * 16 / 15, by_logistic, by_quintile)
  })
  jackknife <- svrepdesign(data = s[w > 0, ], weights = w[w > 0], repweights = repeated[w > 0, ],
                           type = "JK1", scale = 15 / 16, mse = TRUE)
  estimates(capped(jackknife))
  designs <- list(plain, calibrated(plain), capped(production), capped(propensity),
                  design_of(s, s$base * s$eligible))
  sapply(designs, estimates)
}

if (arguments[2] == "agency") {
  samples <- split(people, people$replication)
  invisible(agency(samples[[1]]))  # to warm up
  time <- system.time(results <- lapply(samples, agency))
} else {
  time <- system.time(results <- do.call(replicate_weights, as.list(arguments[-1])))
}
writeBin(as.numeric(unlist(results, use.names = FALSE)), "results.bin")
cat(time[["user.self"]] + time[["sys.self"]], "\n")
