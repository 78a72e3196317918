# Makes this folder's CSV files with R's survey package: Rscript make.R
# The population is made up. R works out the inclusion probabilities and draws the samples itself.
suppressMessages(library(survey))
options(survey.lonely.psu = "adjust")
set.seed(1)

homes <- data.frame(household = 1:160, size = sample(1:4, 160, TRUE),
                    region = sample(c("north", "south", "west"), 160, TRUE),
                    measure = round(exp(rnorm(160, 1, 0.8)), 2))
people <- homes[rep(1:160, homes$size), ]
people$row <- seq_len(nrow(people)) - 1
people$female <- rbinom(nrow(people), 1, 0.5)
people$old <- rbinom(nrow(people), 1, 0.4)
people$y <- round(10 + 3 * people$old + people$measure + rnorm(nrow(people), 0, 2), 2)
people$own_weight <- round(exp(rnorm(nrow(people), 3, 0.6)), 1)

capped <- function(measure, take, expected) {
  scale <- uniroot(function(k) sum(pmin(1, k * measure) * take) - expected, c(0, 1e3), tol = 1e-15)
  pmin(1, scale$root * measure)
}

draw <- function(kind, stratified, per_cluster) {
  homes$take <- pmin(homes$size, per_cluster)
  homes$stratum <- if (stratified) homes$region else "all"
  do.call(rbind, lapply(split(homes, homes$stratum), function(h) {
    measure <- if (kind %in% c("poisson", "pps")) h$measure else rep(1, nrow(h))
    h$pi <- capped(measure, h$take, 0.45 * sum(h$take))
    h$expected <- 0.45 * sum(h$take)
    if (kind %in% c("bernoulli", "poisson")) return(h[runif(nrow(h)) < h$pi, ])
    h$pi <- capped(measure, 1, round(sum(h$pi)))
    h$expected <- sum(capped(measure, 1, round(sum(h$pi))) * h$take)
    h <- h[sample(nrow(h)), ]
    h[diff(floor(runif(1) + c(0, cumsum(h$pi)))) > 0, ]
  }))
}

design_of <- function(kind, chosen) {
  s <- merge(people, chosen[c("household", "take", "stratum", "pi", "expected")])
  s <- s[ave(runif(nrow(s)), s$household, FUN = rank) <= s$take, ]
  s <- s[order(s$row), ]
  s$share <- s$take / s$size
  s$p <- s$pi * s$share
  # Poisson sampling is a two-stage design whose clusters are each alone in a stratum.
  s$variance_stratum <- if (kind %in% c("bernoulli", "poisson")) s$household else
    ifelse(s$pi == 1, paste("certain", s$household), s$stratum)
  if (kind %in% c("bernoulli", "poisson") && all(s$take > 1 | s$size == 1)) {
    joint <- outer(s$p, s$p)
    together <- outer(s$household, s$household, "==")
    joint[together] <- matrix(s$p * (s$take - 1) / pmax(s$size - 1, 1), nrow(s), nrow(s))[together]
    diag(joint) <- s$p
    exact <- svydesign(~1, fpc = ~p, data = s, pps = ppsmat(joint, tolerance = 0), variance = "HT")
  } else exact <- NULL
  list(stages = svydesign(~household + row, strata = ~variance_stratum, fpc = ~pi + share, data = s,
                          pps = if (kind == "pps") "brewer" else FALSE), exact = exact)
}

# With one person per cluster R's second stage takes squares about 0, which for a total counts the
# mean itself as variance. So give that stage the variable less its mean, as nrsim does.
centred_se <- function(design, inside) {
  variance <- function(z, first_stage_only) {
    options(survey.ultimate.cluster = first_stage_only)
    on.exit(options(survey.ultimate.cluster = FALSE))
    vcov(svytotal(cbind(z), design))
  }
  z <- design$variables$y * inside
  centred <- z - weighted.mean(z, weights(design))
  sqrt(variance(z, TRUE) + variance(centred, FALSE) - variance(centred, TRUE))
}

measure <- function(design, method, one_per_cluster = FALSE) {
  do.call(rbind, lapply(c("mean", "total"), function(estimand) {
    statistic <- if (estimand == "mean") svymean else svytotal
    parts <- list(all = design, `female=0` = subset(design, female == 0),
                  `female=1` = subset(design, female == 1))
    fits <- lapply(parts, function(part) statistic(~y, part))
    standard_error <- sapply(fits, SE)
    if (one_per_cluster && estimand == "total") {
      female <- design$variables$female
      standard_error <- sapply(list(1, 1 - female, female), centred_se, design = design)
    }
    data.frame(method, estimand, domain = names(parts), estimate = sapply(fits, coef), standard_error)
  }))
}

samples <- values <- NULL
record <- function(name, design, exact, frame_weights) {
  people$w <- frame_weights
  margins <- list(xtabs(w ~ region, people), xtabs(w ~ female + old, people))
  model <- ~region + female * old
  raked <- rake(design, list(~region, ~female + old), margins,
                control = list(maxit = 1000, epsilon = 1e-13))
  # calibrate reaches the same weights as rake, and takes its residuals by exact regression.
  calibrated <- calibrate(design, model, colSums(people$w * model.matrix(model, people)),
                          calfun = "raking", epsilon = 1e-13, maxit = 1000)
  trimmed <- trimWeights(design, upper = 1.6 * median(weights(design)), strict = TRUE)
  s <- design$variables
  samples <<- rbind(samples, data.frame(design = name, s[c("row", "expected")], full = weights(design),
                                        raked = weights(raked), trimmed = weights(trimmed)))
  values <<- rbind(values, data.frame(design = name, rbind(
    measure(if (is.null(exact)) design else exact, "full", endsWith(name, " 1")),
    measure(calibrated, "raked"), measure(trimmed, "trimmed"))))
}

for (kind in c("bernoulli", "poisson", "srs", "pps")) {
  for (variant in list(list(FALSE, 9), list(TRUE, 9), list(TRUE, 2), list(FALSE, 1))) {
    designs <- design_of(kind, draw(kind, variant[[1]], variant[[2]]))
    record(paste(kind, if (variant[[1]]) "stratified" else "plain", variant[[2]]),
           designs$stages, designs$exact, 1)
  }
}
census <- svydesign(~household, weights = ~own_weight, fpc = ~all,
                    data = transform(people, all = 160, expected = 0))
record("census plain 9", census, NULL, people$own_weight)

write.csv(people, "population.csv", row.names = FALSE, quote = FALSE)
write.csv(data.frame(lapply(samples, function(x) if (is.numeric(x)) signif(x, 11) else x)),
          "samples.csv", row.names = FALSE, quote = FALSE)
write.csv(values, "values.csv", row.names = FALSE, quote = FALSE)
