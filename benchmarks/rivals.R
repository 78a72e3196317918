# Seconds for one rpms tree, and for one replication of the paper's five methods, on a saved sample.
# Arguments: the sample's CSV file, and how often to repeat.
suppressMessages({ library(rpms); library(xgboost) })
arguments <- commandArgs(trailingOnly = TRUE)
sample <- read.csv(arguments[1])
repeats <- as.integer(arguments[2])
covariates <- setdiff(names(sample), c("y", "weight", "responded"))
for (name in c("occupation", "race", "family_type", "region")) sample[[name]] <- factor(sample[[name]])

tree <- function(names) {
  predict(rpms(reformulate(names, "responded"), sample, weights = ~weight), sample)
}
boosted <- function(x, target, rows) {
  weights <- sample$weight[rows] / mean(sample$weight[rows])
  settings <- list(objective = "binary:logistic", max_depth = 3, eta = 0.1, min_child_weight = 10,
                   nthread = 1)
  data <- xgb.DMatrix(x[rows, ], label = target[rows], weight = weights, nthread = 1)
  predict(xgb.train(settings, data, 50), x)
}
seconds <- function(step) system.time(for (i in seq_len(repeats)) step())[["elapsed"]] / repeats

first_tree <- seconds(function() tree(covariates))
the_rest <- seconds(function() {
  x <- model.matrix(reformulate(covariates, intercept = FALSE), sample)
  sample$predicted <<- boosted(x, sample$y, sample$responded == 1)
  tree(c(covariates, "predicted"))
  boosted(cbind(x, sample$predicted), sample$responded, TRUE)
})
cat(first_tree, first_tree + the_rest, "\n")
