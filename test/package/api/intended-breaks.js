// What the API check may find, because users gain by it. Each entry is a pattern for the findings, and words from the
// passage of CHANGELOG.md that gives the upgrade step:
//
//   [/rateLimit\(#1\)\.dryRun is gone/, '`dryRun` is gone'],
module.exports = []
