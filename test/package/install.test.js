const { spawn } = require('node:child_process')
const fs = require('node:fs')
const path = require('node:path')
const manifest = require('../../package.json')
const { freePort } = require('../../scripts/servers')
const { atEnd, checkout, copyOfCheckout, emptyFolder, run, startRedis, until } = require('../support')

jest.setTimeout(240_000)

const tool = (name) => path.join(checkout, 'node_modules', '.bin', name)
const pinned = (...names) => names.map((name) => `${name}@${require(`${name}/package.json`).version}`)
const entries = Object.keys(manifest.exports)
  .filter((entry) => entry !== './package.json')
  .map((entry) => path.posix.join(manifest.name, entry))
const needsOptionalPeer = (entry) => /postgres|express-session|opentelemetry/.test(entry)

const install = (project, ...packages) => run(project, 'npm', 'i', '--prefer-offline', '--no-audit', ...packages)

async function projectWith(source) {
  const project = emptyFolder()
  fs.writeFileSync(path.join(project, 'package.json'), '{ "private": true }')
  await install(project, source, ...pinned('express', 'ioredis'))
  return project
}

async function expectQuickStartToServe(project) {
  const [, quickStart] = fs.readFileSync(path.join(checkout, 'README.md'), 'utf8').match(/^```js\n(.*?)^```/ms)
  fs.writeFileSync(path.join(project, 'app.mjs'), quickStart)
  const settings = { REDIS_URL: (await startRedis()).url, PORT: await freePort(), SESSION_SECRET: 'a'.repeat(32) }
  const app = spawn(process.execPath, ['app.mjs'], {
    cwd: project,
    env: { ...process.env, ...settings },
    stdio: 'inherit',
  })
  atEnd(() => app.kill())
  const get = (route, headers) => fetch(`http://127.0.0.1:${settings.PORT}${route}`, { headers })

  const first = await until(async () => {
    const response = await get('/')
    return response.ok && response
  })
  expect(first.headers.get('x-ratelimit-limit')).toBe('100')
  expect(await (await get('/', { cookie: first.headers.get('set-cookie') })).json()).toEqual({ visits: 2 })
  const time = await (await get('/time')).text()
  const again = await until(async () => {
    const response = await get('/time')
    return /hit/.test(response.headers.get('cache-status')) && response
  })
  expect(await again.text()).toBe(time)
}

describe('the packed tarball', () => {
  let tarball
  let project
  beforeAll(async () => {
    const copy = await copyOfCheckout('node_modules')
    await run(copy, 'npm', 'pack')
    tarball = path.join(copy, `${manifest.name}-${manifest.version}.tgz`)
    project = await projectWith(tarball)
  })

  async function expectToLoad(names) {
    const script = `
      import { createRequire } from 'node:module'
      for (const name of ${JSON.stringify(names)}) {
        const [required, imported] = [createRequire(import.meta.url)(name), await import(name)]
        const exported = Object.keys(required).filter((key) => key !== 'default')
        console.log(name, exported.length > 0 && exported.every((key) => imported[key] === required[key]))
      }`
    fs.writeFileSync(path.join(project, 'load.mjs'), script)
    expect(await run(project, process.execPath, 'load.mjs')).toBe(names.map((name) => `${name} true\n`).join(''))

    const imports = names.map((name, index) => `import * as part${index} from '${name}'\n`).join('')
    for (const file of ['types.mts', 'types.cts']) fs.writeFileSync(path.join(project, file), imports)
    await run(
      project,
      tool('tsc'),
      '--strict',
      '--noEmit',
      '--module',
      'node20',
      '--types',
      'node',
      'types.mts',
      'types.cts',
    )
  }

  test("runs the README's quick start", () => expectQuickStartToServe(project))

  test('runs doctor, which needs pg only for DATABASE_URL', async () => {
    const { url } = await startRedis()
    const doctor = ['npx', '--no', 'express-redis-kit', 'doctor', url, '--timeout', '2s']
    const printed = await run(project, 'env', 'DATABASE_URL=postgres://unused.invalid', ...doctor)
    expect(printed).toMatch(/^pass +a logout is final/m)
    expect(printed).toMatch(/^unknown +outbox +the package pg is not installed/m)
  })

  test('loads by require and import, with types, without the optional peers', async () => {
    await install(project, ...pinned('@types/express', '@types/node'))
    expect(['pg', 'express-session'].filter((name) => fs.existsSync(path.join(project, 'node_modules', name)))).toEqual(
      [],
    )
    await expectToLoad(entries.filter((entry) => !needsOptionalPeer(entry)))
  })

  test('loads every entry point with them', async () => {
    await install(
      project,
      ...pinned('pg', 'express-session', '@types/pg', '@types/express-session'),
      '@opentelemetry/api@1',
    )
    await expectToLoad(entries)
  })

  test('is well formed for every way of resolving it', async () => {
    expect(await run(project, tool('publint'), '--strict', tarball)).toMatch('All good')
    expect(await run(project, tool('attw'), tarball)).toMatch('No problems found')
  })
})

test("a git URL builds on install, and runs the README's quick start", async () => {
  await expectQuickStartToServe(await projectWith(`git+file://${await copyOfCheckout()}`))
})
