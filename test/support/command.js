const { execFile } = require('node:child_process')
const path = require('node:path')
const { bin } = require('../../package.json')
const { checkout } = require('./checkout')

const commandFile = path.join(checkout, bin['express-redis-kit'])

/** Runs `npx express-redis-kit ...args`, with `input` as all that it can read. */
function runCommand(args, env = {}, input = '') {
  return new Promise((resolve) => {
    const child = execFile(
      process.execPath,
      [commandFile, ...args],
      { env: { ...process.env, ...env } },
      (error, stdout, stderr) => resolve({ code: error?.code ?? 0, stdout, stderr }),
    )
    child.stdin.on('error', () => {}).end(input)
  })
}

module.exports = { commandFile, runCommand }
