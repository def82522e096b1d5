// Builds the package as it was at a commit, for the tests and the benchmark that compare it with this checkout.
const { execFileSync } = require('node:child_process')
const fs = require('node:fs')
const path = require('node:path')

const checkout = path.join(__dirname, '..')
const builds = path.join(checkout, 'build', 'commits')

/** The last release. Programs that follow its docs keep working, and the data that it stored opens. */
const RELEASE = '6ef52a7100beb52fc63f8959e4c1532de05ab3c6'
/** The first release, whose stored data opens too. */
const FIRST_RELEASE = '2ec2df9ecf0a4fcc008af9380586795b8ef6cd34'

/** Returns what the command printed. @param {string} cwd @param {string[]} command */
function run(cwd, [program = '', ...args]) {
  return execFileSync(program, args, { cwd, encoding: 'utf8', stdio: 'pipe' }).trim()
}

/** @param {string} commit */
function resolveCommit(commit) {
  try {
    return run(checkout, ['git', 'rev-parse', '--verify', '--end-of-options', `${commit}^{commit}`])
  } catch (cause) {
    throw new Error(`The git history has no commit ${commit}. In a shallow clone, run: git fetch --unshallow`, {
      cause,
    })
  }
}

/** @param {string} hash @param {string} folder */
function build(hash, folder) {
  const archive = path.join(folder, 'source.tar')
  run(checkout, ['git', 'archive', '-o', archive, hash, 'lib', 'package.json', 'package-lock.json', 'tsconfig.json'])
  run(folder, ['tar', '-xf', archive])
  fs.rmSync(archive)
  // The commit gets its own dependencies, as the checkout may have dropped one. It shares the peers, such as ioredis.
  const only = ['--omit=dev', '--omit=peer', '--ignore-scripts', '--prefer-offline', '--no-audit', '--no-fund']
  run(folder, ['npm', 'ci', '--prefix', folder, ...only])
  // Type checking would need the commit's development packages too.
  run(folder, [path.join(checkout, 'node_modules', '.bin', 'tsc'), '--noCheck'])
}

/** Returns the folder of the commit's package, which is built once and then kept. @param {string} commit */
function buildCommit(commit) {
  // A full hash needs no git, so a copy of the checkout can use the builds that were copied with it.
  const kept = /^[\da-f]{40}$/.test(commit) && fs.existsSync(path.join(builds, commit))
  const hash = kept ? commit : resolveCommit(commit)
  const folder = path.join(builds, hash)
  if (fs.existsSync(folder)) return folder

  // Several processes may build at once. Each has a folder of its own, and the first to rename it wins.
  fs.mkdirSync(builds, { recursive: true })
  // npm takes a prefix behind a symbolic link for a linked package.
  const unfinished = fs.mkdtempSync(path.join(fs.realpathSync(builds), 'unfinished-'))
  try {
    build(hash, unfinished)
    fs.renameSync(unfinished, folder)
  } catch (error) {
    fs.rmSync(unfinished, { recursive: true, force: true })
    if (!fs.existsSync(folder)) throw error
  }
  return folder
}

module.exports = { buildCommit, FIRST_RELEASE, RELEASE }
