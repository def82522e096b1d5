const { spawn } = require('node:child_process')
const { once } = require('node:events')
const { atEnd, startRedis } = require('../support')

/** Uses every part, says so, and on a line of input makes more calls and closes only the client. */
async function program(url, ownClient) {
  const kit = require('express-redis-kit')
  const redis = ownClient ? new (require('ioredis').Redis)(url).on('error', () => {}) : kit.createRedis(url)
  const common = { redis, onError: () => {} }
  const cache = kit.createCache({ ...common, local: true })
  const limiter = kit.createLimiter({ ...common, name: 'jobs', limit: 5, window: '1s' })
  const sessions = kit.session({ ...common, secret: 'a secret that only the tests know', waitForReplicas: 1 })
  const views = kit.writeBehind({ ...common, name: 'views', every: '50ms', flush: () => {} })
  cache.keepFresh('top', () => 1, { every: '50ms' })
  const useAll = () =>
    Promise.allSettled([
      cache.getOrLoad('a', () => 1, { ttl: '1m' }),
      limiter.consume('a'),
      sessions.logoutAll(1),
      views.add('a', 1),
    ])
  await useAll()
  console.log('ready')
  await require('node:events').once(process.stdin, 'data')
  process.stdin.destroy()
  await useAll()
  await (ownClient ? redis.disconnect() : redis.quit())
}

const STATES = {
  healthy: () => {},
  frozen: (server) => server.child.kill('SIGSTOP'),
  dead: (server) => server.stop(),
}

describe.each([
  ['createRedis', false],
  ["the user's own client", true],
])('with %s', (_, ownClient) => {
  test.concurrent.each(Object.keys(STATES))(
    'the process exits by itself, silently, when Redis is %s',
    async (state) => {
      const server = await startRedis()
      const child = spawn(process.execPath, ['-e', `(${program})('${server.url}', ${ownClient})`], { cwd: __dirname })
      atEnd(() => child.kill('SIGKILL'))
      let complaints = ''
      child.stderr.on('data', (chunk) => {
        complaints += chunk
      })
      const closed = once(child, 'close')
      await Promise.race([once(child.stdout, 'data'), closed])
      await STATES[state](server)
      child.stdin.write('\n')
      expect([await closed, complaints]).toEqual([[0, null], ''])
    },
  )
})
