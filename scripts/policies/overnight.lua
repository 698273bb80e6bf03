-- For a run that nobody watches: outwait another process, and lose a batch rather than the night.
-- A run in which nothing fits any more gives up after about two hours.
return {
  max_wait_seconds = 30 * 60,
  on_exhausted = "skip",
  max_skips = 3,
}
