const { execFile } = require('node:child_process')
const fs = require('node:fs')
const os = require('node:os')
const path = require('node:path')
const { promisify } = require('node:util')
const { atEnd } = require('./cleanup')

const checkout = path.join(__dirname, '..', '..')

/** Resolves with what the program printed. */
async function run(cwd, program, ...args) {
  try {
    return (await promisify(execFile)(program, args, { cwd, env: process.env })).stdout
  } catch (error) {
    throw new Error(`${error.message}${error.stdout}`)
  }
}

function emptyFolder() {
  const folder = fs.mkdtempSync(path.join(os.tmpdir(), 'erk-test-'))
  atEnd(() => fs.rmSync(folder, { recursive: true, force: true }))
  return folder
}

/**
 * A repository with the files of the working tree, to build in without rewriting what other tests are loading.
 * `borrowed` names ignored folders that it shares with the checkout.
 */
async function copyOfCheckout(...borrowed) {
  const copy = emptyFolder()
  fs.chmodSync(copy, 0o755)
  const present = (names) => names.filter((name) => fs.existsSync(path.join(checkout, name)))
  const files = (await run(checkout, 'git', 'ls-files', '-co', '--exclude-standard')).trim().split('\n')
  for (const file of present(files)) fs.cpSync(path.join(checkout, file), path.join(copy, file))
  for (const name of present(borrowed)) fs.symlinkSync(path.join(checkout, name), path.join(copy, name))
  const author = ['-c', 'user.name=test', '-c', 'user.email=test@example.com']
  await run(copy, 'git', 'init')
  await run(copy, 'git', 'add', '.')
  await run(copy, 'git', ...author, 'commit', '--no-gpg-sign', '-m', 'Copy')
  return copy
}

module.exports = { checkout, copyOfCheckout, emptyFolder, run }
