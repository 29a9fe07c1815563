# Time bayesm's mixture sampler. Arguments: a file of doubles holding start labels and rows, its
# shape, K, the number of sweeps and the prior's mean precision. The answer is the first coordinates' means.
if (!requireNamespace("bayesm", quietly = TRUE)) quit()
arguments <- commandArgs(trailingOnly = TRUE)
sizes <- as.numeric(arguments[-1])
table <- matrix(readBin(arguments[1], "double", prod(sizes[1:2])), sizes[1], byrow = TRUE)
num_components <- sizes[3]
num_sweeps <- sizes[4]
y <- table[, -1, drop = FALSE]
dim <- ncol(y)

# This is the compiled loop of rnmixGibbs, whose wrapper does not take starting labels.
set.seed(0)
seconds <- system.time(
  run <- bayesm:::rnmixGibbs_rcpp_loop(
    y, matrix(0, 1, dim), matrix(sizes[5]), dim + 4, diag(dim), rep(1, num_components),
    rep(1 / num_components, num_components), table[, 1], num_sweeps, min(10, num_sweeps %/% 50), 0
  )
)[["elapsed"]]
retained_draws <- run$compdraw[-seq_len(length(run$compdraw) %/% 2)]
cat(seconds, rowMeans(sapply(retained_draws, function(draw) sort(sapply(draw, function(c) c$mu[1])))), "\n")
