// What the API check may find, because users gain by it. Each entry is a pattern for the findings, and words from the
// passage of CHANGELOG.md that gives the upgrade step.
module.exports = [
  // '1M' is refused, where it was warned of.
  [/ErrorCode no longer accepts "ERK_AMBIGUOUS_DURATION"/, '`ERK_AMBIGUOUS_DURATION` is gone'],
]
