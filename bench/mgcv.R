# Time mgcv's bam on all cores. Arguments: a file of doubles holding y and the columns, its shape,
# and the basis size. The answer is the fit at the first 100 rows.
if (!requireNamespace("mgcv", quietly = TRUE)) quit()
arguments <- commandArgs(trailingOnly = TRUE)
sizes <- as.numeric(arguments[-1])
frame <- data.frame(matrix(readBin(arguments[1], "double", prod(sizes[1:2])), sizes[1], byrow = TRUE))
model <- reformulate(sprintf("s(%s, bs = 'ps', k = %d)", names(frame)[-1], sizes[3]), names(frame)[1])

run <- function(threads) mgcv::bam(model, data = frame, discrete = TRUE, nthreads = threads)
fit <- run(1)
seconds <- sapply(c(1, parallel::detectCores()), function(n) system.time(run(n))[["elapsed"]])
cat(min(seconds), fitted(fit)[1:100], "\n")
