const path = require('node:path')
const { buildCommit, FIRST_RELEASE, RELEASE } = require('../../scripts/commits')

/** The folder of a release's package. The first call builds it from git history. */
const releaseFolder = (commit = RELEASE) => buildCommit(commit)

/** What `require('express-redis-kit')` gave at a release, or another entry point such as `'./postgres'`. */
function loadRelease(entry = '.', commit = RELEASE) {
  const { exports } = require(path.join(releaseFolder(commit), 'package.json'))
  return require(path.join(releaseFolder(commit), exports[entry].default))
}

module.exports = { FIRST_RELEASE, loadRelease, RELEASE, releaseFolder }
