# usage: Rscript spatstat.R POINTS.csv WINDOWS.csv OUT.csv
# POINTS.csv has the columns case, set, x, y and fitted; WINDOWS.csv has set, x and y.
suppressMessages(library(spatstat))
files <- commandArgs(TRUE)
windows <- lapply(split(read.csv(files[2]), ~set), function(ring) owin(poly = ring[c("x", "y")]))
scores <- lapply(split(read.csv(files[1]), ~case), function(points) {
  half <- function(rows) suppressWarnings(ppp(points$x[rows], points$y[rows], window = windows[[points$set[1]]]))
  fitted <- half(points$fitted == 1)
  held <- half(points$fitted == 0)
  score <- function(image) sum(log(pmax(safelookup(image, held, warn = FALSE), 1e-300))) - integral(image)
  suppressWarnings(data.frame(
    case = points$case[1],
    ppl = score(density(fitted, bw.ppl(fitted), dimyx = 256)),
    diggle = score(density(fitted, bw.diggle(fitted), dimyx = 256)),
    adaptive = score(densityAdaptiveKernel(fitted, dimyx = 256))
  ))
})
write.csv(do.call(rbind, scores), files[3], row.names = FALSE)
