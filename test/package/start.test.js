const { spawn } = require('node:child_process')
const { once } = require('node:events')
const fs = require('node:fs')
const path = require('node:path')
const {
  atEnd,
  connect,
  copyOfCheckout,
  emptyFolder,
  openPool,
  run,
  startPostgres,
  startRedis,
  until,
} = require('../support')

jest.setTimeout(120_000)

/** Runs `npm start`'s script in a process group of its own, as a terminal would. */
function start(cwd, settings) {
  const child = spawn(process.execPath, ['scripts/start.js'], {
    cwd,
    detached: true,
    env: { ...process.env, PORT: '0', ...settings },
  })
  const demo = { child, output: '', closed: once(child, 'close') }
  for (const stream of [child.stdout, child.stderr])
    stream.on('data', (chunk) => Object.assign(demo, { output: demo.output + chunk }))
  atEnd(() => child.kill() && demo.closed)
  return demo
}

async function urlOf(demo) {
  await until(() => demo.output.includes('http://') || demo.child.exitCode !== null, 90_000)
  expect(demo.output).toMatch('The school is open')
  return demo.output.match(/http:\S+/)[0]
}

test('it serves the demo on throwaway servers, and Ctrl-C leaves no process and no file behind', async () => {
  const copy = await copyOfCheckout('node_modules', '.servers')
  const demo = start(copy, { REDIS_URL: '', DATABASE_URL: ' ' })
  expect((await fetch(await urlOf(demo))).status).toBe(200)
  expect(demo.output).toMatch(/throwaway Redis.*throwaway Postgres/s)

  process.kill(-demo.child.pid, 'SIGINT')
  await demo.closed
  expect(() => process.kill(-demo.child.pid, 0)).toThrow('ESRCH')
  expect(await run(copy, 'git', 'status', '--porcelain')).toBe('')
})

test("it uses the user's own servers when the environment names them, and leaves them running", async () => {
  const [redis, postgres] = await Promise.all([startRedis(), startPostgres()])
  const demo = start(await copyOfCheckout('node_modules'), { REDIS_URL: redis.url, DATABASE_URL: postgres.url })
  expect((await fetch(`${await urlOf(demo)}lessons/1`)).status).toBe(200)
  demo.child.kill('SIGINT')
  await demo.closed

  expect(demo.output).not.toMatch('throwaway')
  expect(await (await connect(redis.url)).dbsize()).toBeGreaterThan(0)
  expect((await openPool(postgres.url).query('SELECT * FROM school.lessons')).rowCount).toBe(12)
})

test('with no server and no way to install one, one message gives the command to run', async () => {
  const bin = emptyFolder()
  fs.symlinkSync(process.execPath, path.join(bin, 'node'))
  const demo = start(await copyOfCheckout(), { PATH: bin })
  expect(await demo.closed).toEqual([1, null])
  expect(demo.output).toMatch(/^Could not install Redis.*Run this, then try again:\s+.*install.* redis.*\s*$/)
})
