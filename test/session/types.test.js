const { spawnSync } = require('node:child_process')
const fs = require('node:fs')
const path = require('node:path')

const checkout = path.join(__dirname, '..', '..')
const PART = 'express-redis-kit/session'

/** Type-checks `source` and every declaration file that it reaches. Returns the errors and those files. */
function compile(name, source, ...moreFlags) {
  const folder = path.join(checkout, 'build', 'session-types')
  fs.mkdirSync(folder, { recursive: true })
  fs.writeFileSync(path.join(folder, name), source)
  const flags = '--ignoreConfig --noEmit --strict --module node20 --types node --listFiles'.split(' ')
  const tsc = path.join(checkout, 'node_modules/.bin/tsc')
  const { stdout } = spawnSync(tsc, [...flags, ...moreFlags, name], { cwd: folder, encoding: 'utf8' })
  return { errors: stdout.split('\n').filter((line) => line.includes('error TS')), files: stdout }
}

const app = (entry, imports = `import { session } from '${entry}'`) => `
  import express from 'express'
  import { Redis } from 'ioredis'
  ${imports}
  declare module '${entry}' {
    interface SessionData { views: number }
  }
  const sessions = session({ redis: new Redis(), secret: ['a'], userId: (data) => data.views, indexes: { n: (data) => data.views } })
  express().use(sessions).get('/', async (req, res, next) => {
    req.session.views = (req.session.views ?? 0) + 1
    // @ts-expect-error
    req.session.views = 'many'
    // @ts-expect-error
    req.session.unknown = 1
    req.session.cookie.maxAge = 1000
    const views: number = await req.session.update((data) => (data.views = (data.views ?? 0) + 1))
    // @ts-expect-error
    await req.session.update((data) => data.unknown)
    await req.session.rotate().then(() => sessions.logoutBy('n', views)).then((count) => count.toFixed())
    req.session.save(next).touch()
    req.session.regenerate((error) => next(error))
    req.session.reload((error: Error) => next(error))
    await new Promise((resolve) => req.session.save(resolve))
    req.sessionStore.destroy(req.sessionID, next)
    await req.session.destroy().then(() => sessions.logoutAll(1, { except: req }))
    res.end()
  })`

test.each([
  ['root.mts', 'express-redis-kit'],
  ['named.cts', PART],
  ['default.mts', PART, `import session from '${PART}'`],
  ['default.cts', PART, `import session from '${PART}'`],
  ['required.cts', PART, `import session = require('${PART}')`],
  ['mixed.cts', 'express-redis-kit', `import session from '${PART}'`],
])('%s augments SessionData, and needs the types of neither express-session nor pg', (name, entry, ...[imports]) => {
  const { errors, files } = compile(name, app(entry, imports))
  expect(errors).toEqual([])
  expect(files).toContain('dist/session/types.d.ts')
  expect(files).not.toMatch(/@types\/(express-session|pg)\//)
})

test.each(['express-redis-kit', PART])('what is added through %s shows through both entry points', (entry) => {
  const more = `
    import type { SessionData as Root } from 'express-redis-kit'
    import type { SessionData as Part } from '${PART}'
    declare module '${entry}' {
      interface Session { theme: string }
    }
    declare const [root, part, req]: [Root, Part, express.Request]
    req.session.theme.repeat(root.views + part.views)`
  expect(compile('both.mts', app(entry) + more).errors).toEqual([])
})

test('a bare require and a default import are the factory, beside every name of the part', () => {
  const session = require(PART)
  expect({ ...session }).toEqual({ ...require('../../dist/session') })
  expect(() => session({})).toThrow('session() option redis')
  const program = `
    import byDefault, { session, connectRedisSessions } from '${PART}'
    console.log([byDefault, session, connectRedisSessions].map((value) => typeof value).join())`
  const { stdout } = spawnSync(process.execPath, ['--input-type=module', '-e', program], { cwd: checkout })
  expect(String(stdout)).toBe('function,function,function\n')
})

test('the types compile beside those of express-session and passport', () => {
  const beside = `
    import expressSession from 'express-session'
    import passport from 'passport'
    import { RedisStore } from 'express-redis-kit/express-session'
    declare module 'express-session' {
      interface SessionData { theme: string }
    }
    const store = new RedisStore({ redis: new Redis(), userId: (data) => data.theme })
    express().use(expressSession({ store, secret: 'a' }), passport.session()).get('/', (req, _res, next) => {
      req.session.theme = 'dark'
      req.logOut(() => store.logoutAll(1, { except: req }).then(next))
    })`
  expect(compile('beside.mts', app('express-redis-kit') + beside).errors).toEqual([])
})

test('the middleware takes an upgrade request, and still has the type of any other handler', () => {
  const more = `
    express().listen().on('upgrade', (req) => {
      sessions(req, {}, (error) => error?.message ?? (req as express.Request).session.views)
      void new Promise((resolve) => sessions(req, {}, resolve))
      // @ts-expect-error
      sessions({}, {}, () => {})
    })
    const wrapper: express.RequestHandler = (req, res, next) => sessions(req, res, (error) => next(error?.cause))
    const { logoutAll, logoutBy, list, revoke, token, watch } = sessions
    const wrapped: typeof sessions = Object.assign(wrapper, { logoutAll, logoutBy, list, revoke, token, watch })
    express().get('/:id', wrapped, (req, res) => res.json(req.params.id))
    declare const [req, res]: Parameters<typeof sessions>
    res.json(req.session.views)`
  expect(compile('upgrade.mts', app('express-redis-kit') + more, '--skipLibCheck').errors).toEqual([])
})

test('the root loads neither express-session nor pg', () => {
  const program = "require('express-redis-kit'); console.log(Object.keys(require.cache).join('\\n'))"
  const { stdout } = spawnSync(process.execPath, ['-e', program], { cwd: checkout, encoding: 'utf8' })
  expect(stdout).toContain('dist/session/middleware.js')
  expect(stdout).not.toMatch(/node_modules\/(express-session|pg)\//)
})

test('environment variables fit the options under the settings that `tsc --init` writes', () => {
  const source = `
    import { createRedis, rateLimit, responseCache, session } from 'express-redis-kit'
    const { SECRET: secret, PREFIX: prefix, TIME: time } = process.env
    const common = { redis: createRedis(), prefix, timeout: time }
    session({ ...common, secret, idleTimeout: time })
    rateLimit({ ...common, window: time })
    responseCache({ ...common, ttl: time })`
  expect(compile('environment.ts', source, '--exactOptionalPropertyTypes', '--skipLibCheck').errors).toEqual([])
})
