const { spawnSync } = require('node:child_process')
const fs = require('node:fs')
const path = require('node:path')

const asRoot = process.getuid?.() === 0
const checkout = path.join(__dirname, '..')

/** @param {string} folder @returns {boolean} */
function openToAll(folder) {
  const parent = path.dirname(folder)
  return (fs.statSync(folder).mode & 0o001) !== 0 && (parent === folder || openToAll(parent))
}

/** Postgres will not run as root, and another user cannot run a program that lies in a private folder of root's. */
const isPrivate = asRoot && !openToAll(checkout)
const condaFolder = isPrivate ? '/var/cache/express-redis-kit' : path.join(checkout, '.servers')

const FROM_CONDA_FORGE = ['-y', '-q', '--override-channels', '-c', 'conda-forge']

const PROGRAMS = [
  { name: 'Redis', program: 'redis-server', conda: 'redis-server', brew: 'redis', apt: 'redis-server' },
  { name: 'Postgres', program: 'initdb', conda: 'postgresql', brew: 'postgresql@17', apt: 'postgresql' },
  { name: 'PgBouncer', program: 'pgbouncer', conda: 'pgbouncer', brew: 'pgbouncer', apt: 'pgbouncer' },
  { name: 'twemproxy', program: 'nutcracker', conda: 'twemproxy', brew: 'nutcracker', apt: 'nutcracker' },
  { name: 'wrk', program: 'wrk', conda: 'wrk', brew: 'wrk', apt: 'wrk' },
]

/** Debian and Homebrew keep Postgres off the PATH. */
function postgresFolders() {
  return ['/usr/lib/postgresql', '/opt/homebrew/opt', '/usr/local/opt', '/home/linuxbrew/.linuxbrew/opt']
    .filter((parent) => fs.existsSync(parent))
    .flatMap((parent) => fs.readdirSync(parent).map((name) => path.join(parent, name, 'bin')))
    .filter((folder) => folder.includes('postgresql'))
    .sort((a, b) => b.localeCompare(a, 'en', { numeric: true }))
}

/** @param {string} program @returns {string | undefined} */
function find(program) {
  return [
    ...(process.env.PATH ?? '').split(path.delimiter),
    ...postgresFolders(),
    path.join(condaFolder, 'bin'),
    '/usr/sbin',
  ]
    .map((folder) => path.resolve(folder, program))
    .find((file) => fs.existsSync(file))
}

/** Installs those of the named programs that the machine lacks. @param {string[]} names */
function install(names) {
  const missing = () => PROGRAMS.filter(({ name, program }) => names.includes(name) && !find(program))
  /** @param {'name' | 'conda' | 'brew' | 'apt'} field */
  const list = (field) => missing().map((program) => program[field])
  if (missing().length === 0) return

  const verb = fs.existsSync(path.join(condaFolder, 'conda-meta')) ? 'install' : 'create'
  const sudo = asRoot ? [] : ['sudo', '-n']
  const apt = [...sudo, 'env', 'DEBIAN_FRONTEND=noninteractive', 'apt-get', '-qq']
  const installers = {
    micromamba: [['micromamba', verb, '-p', condaFolder, ...FROM_CONDA_FORGE, ...list('conda')]],
    brew: [['brew', 'install', ...list('brew')]],
    'apt-get': [
      [...apt, 'update'],
      [...apt, 'install', '-y', ...list('apt')],
    ],
  }
  for (const [installer, commands] of Object.entries(installers)) {
    if (!find(installer)) continue
    console.log(`Installing ${list('name').join(' and ')}: ${commands.at(-1)?.join(' ')}`)
    commands.every(([program = '', ...args]) => spawnSync(program, args, { stdio: 'inherit' }).status === 0)
    if (missing().length === 0) return
  }
  const command =
    process.platform === 'darwin'
      ? `brew install ${list('brew').join(' ')}`
      : `${asRoot ? '' : 'sudo '}apt-get install -y ${list('apt').join(' ')}`
  throw new Error(`Could not install ${list('name').join(' and ')}. Run this, then try again:\n\n  ${command}\n`)
}

/** The path of one version of a program, such as `node` of `nodejs=24`. @param {string} program @param {string} spec */
function fromCondaForge(program, spec) {
  const versions = isPrivate ? '/var/cache/express-redis-kit-versions' : path.join(checkout, '.matrix')
  const folder = path.join(versions, spec.replace('=', '-'))
  const file = path.join(folder, 'bin', program)
  if (fs.existsSync(file)) return file
  console.log(`Installing ${spec} from conda-forge…`)
  spawnSync('micromamba', ['create', '-p', folder, ...FROM_CONDA_FORGE, spec], { stdio: 'inherit' })
  if (!fs.existsSync(file)) throw new Error(`Could not install ${spec}. It takes micromamba.`)
  return file
}

/** The path of a major version of Node.js, by default the running one. @param {string | undefined} major */
function nodeOfVersion(major) {
  const isRunning = !major || process.version.startsWith(`v${major}.`)
  return isRunning ? process.execPath : fromCondaForge('node', `nodejs=${major}`)
}

module.exports = { asRoot, find, fromCondaForge, install, nodeOfVersion }
