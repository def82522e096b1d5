// What `npm start`, `npm test` and the measurements share. It must load before `npm install` has run.
const { spawn } = require('node:child_process')
const { once } = require('node:events')
const fs = require('node:fs')
const path = require('node:path')
const { install } = require('./binaries')
const { stopServers } = require('./servers')

const checkout = path.join(__dirname, '..')

/** @type {Set<import('node:child_process').ChildProcess>} */
const children = new Set()
let interrupted = false

/** Rejects unless the command succeeds. @param {string[]} command @param {import('node:child_process').SpawnOptions} [options] */
async function run([program = '', ...args], options) {
  if (interrupted) throw new Error('Interrupted')
  const child = spawn(program, args, { cwd: checkout, stdio: 'inherit', ...options })
  children.add(child)
  const [code] = await once(child, 'exit')
  children.delete(child)
  if (code !== 0) throw new Error(`Failed: ${[program, ...args].map((word) => path.basename(word)).join(' ')}`)
}

/** @param {string} name */
function tool(name) {
  return path.join(checkout, 'node_modules', '.bin', name)
}

/** Whether each package of a folder's lock file is there, in its version. @param {string} folder */
function matchesLockFile(folder) {
  const read = (/** @type {string} */ file) => JSON.parse(fs.readFileSync(path.join(folder, file), 'utf8'))
  return Object.entries(read('package-lock.json').packages).every(([place, { version, optional }]) => {
    const manifest = path.join(place, 'package.json')
    if (!fs.existsSync(path.join(folder, manifest))) return optional
    return place === '' || read(manifest).version === version
  })
}

/** Installs a folder's packages, unless they match its lock file already. */
async function installPackages(folder = checkout) {
  if (matchesLockFile(folder)) return
  // `npm ci` first empties node_modules, which a test that ran this command is itself running from.
  if (process.env.JEST_WORKER_ID) throw new Error('The installed packages do not match package-lock.json. Run: npm ci')
  console.log('Installing packages…')
  await run(['npm', 'ci', '--include=dev', '--ignore-scripts', '--no-audit', '--no-fund'], { cwd: folder })
}

/** @param {string[]} programs What to install if it is missing: 'Redis', 'Postgres', 'wrk'. */
async function setUp(programs) {
  install(programs)
  await installPackages()
  console.log('Building…')
  await run([tool('tsc')])
  await run([tool('tsc'), '-p', 'examples'])
}

/** Runs a command's work. However it ends, what it started is stopped. @param {() => Promise<void>} work */
function main(work) {
  for (const signal of /** @type {const} */ (['SIGINT', 'SIGTERM', 'SIGHUP'])) {
    process.on(signal, () => {
      interrupted = true
      for (const child of children) child.kill('SIGTERM')
    })
  }
  void work()
    .catch((error) => {
      if (!interrupted) console.error(error.message)
      process.exitCode = interrupted ? 130 : 1
    })
    .finally(stopServers)
}

module.exports = { installPackages, main, run, setUp, tool }
