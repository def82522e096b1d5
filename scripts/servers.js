// Throwaway servers on free loopback ports, for the demo, the tests and the measurements.
const { execFile, spawn } = require('node:child_process')
const { randomBytes } = require('node:crypto')
const { once } = require('node:events')
const fs = require('node:fs')
const net = require('node:net')
const os = require('node:os')
const path = require('node:path')
const { promisify } = require('node:util')
const { asRoot, find } = require('./binaries')

const NOBODY = 65_534

/** How to stop each server that runs. @type {Set<() => Promise<void>>} */
const running = new Set()

/** @returns {Promise<number>} */
async function freePort() {
  const server = net.createServer().listen(0, '127.0.0.1')
  await once(server, 'listening')
  const { port } = /** @type {net.AddressInfo} */ (server.address())
  await once(server.close(), 'close')
  return port
}

/** @param {string} program */
function locate(program) {
  const file = find(program)
  if (!file) throw new Error(`${program} is not installed. \`npm test\` installs it.`)
  return file
}

/**
 * Starts a server that owns `folder`, and resolves when it prints `ready`, or, if that is a port, listens on it.
 * @param {string[]} command
 * @param {{ folder: string, ready: RegExp | number, stopSignal: NodeJS.Signals, user?: { uid?: number, gid?: number } }} options
 */
async function launch([program = '', ...args], { folder, ready, stopSignal, user }) {
  const child = spawn(program, args, { cwd: folder, env: { ...process.env, LC_ALL: 'C' }, ...user })
  const exited = new Promise((resolve) => child.once('close', resolve))
  const signal = () => {
    child.kill('SIGCONT')
    child.kill(stopSignal)
  }
  const stop = async () => {
    signal()
    await exited
    process.off('exit', signal)
    running.delete(stop)
    fs.rmSync(folder, { recursive: true, force: true })
  }
  process.setMaxListeners(0).on('exit', signal)
  running.add(stop)

  /** @type {string | undefined} */
  let output = ''
  await new Promise((resolve, reject) => {
    /** @param {Buffer} chunk */
    const read = (chunk) => {
      if (output === undefined) return
      output += chunk
      if (typeof ready !== 'number' && ready.test(output)) resolve(undefined)
    }
    const knock = () => {
      if (child.exitCode !== null || child.killed) return
      const socket = net.connect(Number(ready), '127.0.0.1', () => resolve(socket.destroy()))
      socket.on('error', () => setTimeout(knock, 20))
    }
    if (typeof ready === 'number') knock()
    child.stdout.on('data', read)
    child.stderr.on('data', read)
    child.on('error', reject).on('close', () => reject(new Error(`${program} did not start:\n${output}`)))
  })
  output = undefined
  return { child, stop }
}

/**
 * Another process may take a free port before the server does.
 * @template Server @param {() => Promise<Server>} start @returns {Promise<Server>}
 */
async function retryIfPortTaken(start, attempts = 5) {
  try {
    return await start()
  } catch (error) {
    if (attempts === 1 || !/already in use/i.test(String(error))) throw error
    return retryIfPortTaken(start, attempts - 1)
  }
}

/**
 * `args` are more settings, or a function of the port that gives them. `config` is the text of a configuration file.
 * `program`, or else REDIS_SERVER, names another program than redis-server.
 * @param {{ port?: number, args?: string[] | ((port: number) => string[]), config?: string, program?: string }} options
 */
function startRedis({ port: fixedPort, args = [], config = '', program = process.env.REDIS_SERVER } = {}) {
  return retryIfPortTaken(async () => {
    const port = fixedPort ?? (await freePort())
    const folder = fs.mkdtempSync(path.join(os.tmpdir(), 'erk-redis-'))
    fs.writeFileSync(path.join(folder, 'redis.conf'), `bind 127.0.0.1\nport ${port}\n${config || 'save ""'}\n`)
    const more = typeof args === 'function' ? args(port) : args
    const command = [program ?? locate('redis-server'), path.join(folder, 'redis.conf'), ...more]
    const server = await launch(command, { folder, ready: /Ready to accept|\+monitor/, stopSignal: 'SIGKILL' })
    return { ...server, host: '127.0.0.1', port, url: `redis://127.0.0.1:${port}` }
  })
}

/** @param {{ args?: string[], program?: string }} options `program` is the initdb of another version. */
function startPostgres({ args = [], program = locate('initdb') } = {}) {
  const initdb = fs.realpathSync(program)
  const user = asRoot ? { uid: NOBODY, gid: NOBODY } : {}
  const password = randomBytes(12).toString('hex')
  return retryIfPortTaken(async () => {
    const folder = fs.mkdtempSync(path.join(asRoot ? '/tmp' : os.tmpdir(), 'erk-postgres-'))
    const passwordFile = path.join(folder, 'password')
    fs.writeFileSync(passwordFile, password)
    if (asRoot) for (const file of [folder, passwordFile]) fs.chownSync(file, NOBODY, NOBODY)
    const layout = '-D data -U postgres -A scram-sha-256 --pwfile password -E UTF8 --no-locale --no-sync'.split(' ')
    await promisify(execFile)(initdb, layout, { cwd: folder, ...user }).catch((error) => {
      fs.rmSync(folder, { recursive: true, force: true })
      throw error
    })
    const port = await freePort()
    const postgres = path.join(path.dirname(initdb), 'postgres')
    const command = [postgres, '-D', 'data', '-F', '-h', '127.0.0.1', '-p', `${port}`, '-k', '', ...args]
    const server = await launch(command, { folder, ready: /ready to accept/, stopSignal: 'SIGQUIT', user })
    return { ...server, port, url: `postgres://postgres:${password}@127.0.0.1:${port}/postgres` }
  })
}

/** PgBouncer in front of a server from `startPostgres`. @param {{ url: string }} postgres */
function startPgBouncer(postgres, { mode = 'transaction', poolSize = 2 } = {}) {
  const user = asRoot ? { uid: NOBODY, gid: NOBODY } : {}
  return retryIfPortTaken(async () => {
    const url = new URL(postgres.url)
    const port = await freePort()
    const folder = fs.mkdtempSync(path.join(asRoot ? '/tmp' : os.tmpdir(), 'erk-pgbouncer-'))
    if (asRoot) fs.chownSync(folder, NOBODY, NOBODY)
    const settings = [
      `[databases]\n* = host=127.0.0.1 port=${url.port}`,
      `[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = ${port}\nunix_socket_dir =`,
      `auth_type = scram-sha-256\nauth_file = users\npool_mode = ${mode}\ndefault_pool_size = ${poolSize}\n`,
    ]
    fs.writeFileSync(path.join(folder, 'pgbouncer.ini'), settings.join('\n'))
    fs.writeFileSync(path.join(folder, 'users'), `"${url.username}" "${url.password}"\n`)
    const command = [locate('pgbouncer'), 'pgbouncer.ini']
    const server = await launch(command, { folder, ready: /process up/, stopSignal: 'SIGKILL', user })
    url.port = `${port}`
    return { ...server, port, url: url.href }
  })
}

/**
 * twemproxy before `shards`. `pool` are more settings of its pool, as YAML.
 * @param {{ port: number }[]} shards @param {Record<string, string>} pool
 */
function startTwemproxy(shards, pool = {}) {
  return retryIfPortTaken(async () => {
    const [port, statsPort] = await Promise.all([freePort(), freePort()])
    const folder = fs.mkdtempSync(path.join(os.tmpdir(), 'erk-twemproxy-'))
    const settings = Object.entries({ listen: `127.0.0.1:${port}`, redis: 'true', hash: 'murmur', ...pool })
    const lines = [
      'pool:',
      ...settings.map(([name, value]) => `  ${name}: ${value}`),
      '  servers:',
      ...shards.map((shard, index) => `    - 127.0.0.1:${shard.port}:1 shard${index}`),
    ]
    fs.writeFileSync(path.join(folder, 'pool.yml'), `${lines.join('\n')}\n`)
    const command = [locate('nutcracker'), '-c', 'pool.yml', '-a', '127.0.0.1', '-s', `${statsPort}`, '-o', 'log']
    const server = await launch(command, { folder, ready: port, stopSignal: 'SIGKILL' })
    return { ...server, host: '127.0.0.1', port, url: `redis://127.0.0.1:${port}` }
  })
}

async function stopServers() {
  await Promise.all([...running].map((stop) => stop()))
}

module.exports = { freePort, startPgBouncer, startPostgres, startRedis, startTwemproxy, stopServers }
