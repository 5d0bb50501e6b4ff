# usage: Rscript mgcv.R BINS.csv OUT.csv. BINS.csv has the columns case, t, events and exposure.
suppressMessages(library(mgcv))
files <- commandArgs(TRUE)
grid <- data.frame(t = (0:44 + 0.5) / 50, exposure = 1)
fits <- lapply(split(read.csv(files[1]), ~case), function(bins) {
  fit <- gam(events ~ s(t, bs = "ps", k = 25) + offset(log(exposure)), poisson, bins[bins$exposure > 0, ], method = "REML")
  p <- predict(fit, grid, se.fit = TRUE)
  data.frame(case = bins$case[1], mean = exp(p$fit), lower = exp(p$fit - 1.96 * p$se.fit), upper = exp(p$fit + 1.96 * p$se.fit))
})
write.csv(do.call(rbind, fits), files[2], row.names = FALSE)
