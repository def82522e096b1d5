const { inspect } = require('node:util')
const { createRedis, leaderboard } = require('express-redis-kit')
const { atEnd, startRedis } = require('../support')

/** The options that ioredis ends up with. It never connects. */
function optionsFor(url, options) {
  const redis = createRedis(url, { lazyConnect: true, ...options })
  redis.disconnect()
  return redis.options
}

function errorOf(action) {
  try {
    action()
  } catch (error) {
    return error
  }
}

afterEach(() => {
  delete process.env.REDIS_URL
})

test('the same settings give the same client until it is closed, and it is usable at once', async () => {
  const { url } = await startRedis()
  const redis = createRedis(url)
  expect(createRedis(` ${url}/0 `)).toBe(redis)
  const other = createRedis(`${url}/1`)
  expect(other).not.toBe(redis)
  expect(await redis.set('a', 'b')).toBe('OK')

  const quitting = Promise.all([redis.quit(), other.quit()])
  const next = createRedis(url)
  atEnd(() => next.quit())
  await quitting
  expect(next).not.toBe(redis)
  expect(await next.get('a')).toBe('b')
})

test('the address is the URL, else the options, else REDIS_URL, else the local default', () => {
  expect(optionsFor()).toMatchObject({ host: '127.0.0.1', port: 6379 })
  process.env.REDIS_URL = '""\r'
  expect(optionsFor()).toMatchObject({ host: '127.0.0.1', port: 6379 })
  process.env.REDIS_URL = 'redis://:secret@from-env:1'
  expect(optionsFor('')).toMatchObject({ host: 'from-env', port: 1, password: 'secret' })
  expect(optionsFor(undefined, { host: ' mine ', port: '2' })).toMatchObject({ host: 'mine', port: 2, password: null })
  expect(optionsFor('redis://given')).toMatchObject({ host: 'given', port: 6379, password: null })
})

test.each([
  [
    'rediss://user:p%40ss@host:6380/2',
    { host: 'host', port: 6380, db: 2, username: 'user', password: 'p@ss', tls: {} },
  ],
  ['redis://:p@ss@host', { host: 'host', password: 'p@ss' }],
  [' REDISS://Host:1/ \r\n', { host: 'host', port: 1, db: 0, tls: {} }],
  ['"redis://host:1"', { host: 'host', port: 1 }],
  ['valkey://host:1', { host: 'host', port: 1, tls: undefined }],
  ["\uFEFF'valkeys://:a,b:1=@host'\r", { host: 'host', password: 'a,b:1=', tls: {} }],
  ['host:1', { host: 'host', port: 1 }],
  ['redis:6380', { host: 'redis', port: 6380 }],
  ['redis://[::1]:1', { host: '::1', port: 1 }],
  ['redis://host?family=6&db=3', { family: 6, db: 3 }],
  ['/run/redis.sock', { path: '/run/redis.sock' }],
])('reads %j', (url, expected) => {
  expect(optionsFor(url)).toMatchObject(expected)
})

test.each([
  ['http://user:hunter2@host', /neither redis/],
  ['redis://user:hunter2@host:port', /host or port/],
  ['redis://user:hunter2@host:99999', /host or port/],
  ['redis://user:hunter2#1@host', /percent-encode/],
  ['redis://user:1#hunter2@host', /%23/],
  ['redis://user:hunter2%@host', /%25/],
  ['redis://user:hunter2@host/cache', /database/],
  ['redis://host?password=hunter2', /query/],
  ['redis:///0', /no host/],
  ['6379', /no host/],
  ['redis-cli --tls -u redis://default:hunter2@host:6379', /URL alone, and rediss:/],
  ['redis-cli -h host -a hunter2', /command line/],
  ['host:6380,password=hunter2=,ssl=True,abortConnect=False', /write rediss:\/\/:password@host/],
  ['redis+sentinel://:hunter2@a:26379,b:26379/main', /createRedis\({ sentinels/],
  ['redis://:hunter2@a:1,b:2', /createRedis\({ cluster/],
  ['unix:///run/redis.sock?password=hunter2', /path alone/],
  ['REDIS_URL="redis://:hunter2@host"', /what follows the =/],
  ['$REDIS_URL', /not expanded/],
  ['redis://:"hunter2"@host', /password has quotes/],
  ['redis://:hunter2@"host":1', /host holds quotes/],
])('refuses %j by its fault, and never shows the password', (url, fault) => {
  const error = errorOf(() => optionsFor(url))
  expect(error).toMatchObject({ code: 'ERK_BAD_OPTION', message: expect.stringMatching(fault) })
  expect(inspect(error)).not.toMatch('hunter2')
})

test.each([
  [{ pasword: 'hunter2' }, /no option pasword\. Did you mean password/],
  [{ port: 'abc' }, /option port must be a whole number/],
  [{ host: 'redis://:hunter2@host' }, /option host must be a host's name/],
  [{ cluster: [] }, /option cluster must be at least one address/],
  [{ cluster: ['redis://:hunter2@host:1'] }, /cluster\[0\] must be only a host and a port/],
  [{ host: 'host # the cache' }, /option host must be a host's name/],
  [{ host: '' }, /option host .*variable empty/],
  [{ password: 'hunter2\r' }, /option password .*carriage return/],
  [{ password: '"hunter2"' }, /option password .*quotes/],
  [{ sentinels: 'a:1', name: 'main', sentinelPassword: 'hunter2\n' }, /option sentinelPassword .*line break/],
  [{ keyPrefix: '"app:"' }, /option keyPrefix .*quotes/],
  [{ enableReadyCheck: 'perhaps' }, /option enableReadyCheck must be true or false/],
  [{ cluster: 'a:1', db: 2 }, /option db must be left out with cluster/],
  [{ cluster: 'a:1', redisOptions: { db: 2 } }, /option db must be left out with cluster/],
  [{ cluster: 'redis://a:1/2' }, /cluster\[0\] must be only a host and a port/],
  [{ sentinels: 'a:1' }, /option name/],
  [{ sentinels: 'a:1', name: 'main', cluster: 'b:1' }, /one of cluster and sentinels/],
])('refuses the options %j', (options, fault) => {
  const error = errorOf(() => optionsFor(undefined, options))
  expect(error.message).toMatch(fault)
  expect(inspect(error)).not.toMatch('hunter2')
})

test('options work as an env file saves them', () => {
  const clean = { host: '::1', port: 1, db: 2, family: 6, username: 'app', enableReadyCheck: false, keepAlive: 0 }
  const saved = Object.fromEntries(Object.entries(clean).map(([name, value]) => [name, `"${value}"\r`]))
  expect(optionsFor('""', saved)).toMatchObject(clean)
  expect(optionsFor('', { host: '[::1]', commandTimeout: '5s' })).toMatchObject({ host: '::1', commandTimeout: 5000 })
  expect(optionsFor('', { sentinels: '"a:1","b:2"\r', name: '"main"' })).toMatchObject({
    sentinels: [{ host: 'a' }, { host: 'b' }],
    name: 'main',
  })
  expect(optionsFor('', { cluster: 'a:1', db: '0' }).redisOptions.db).toBe(0)
})

test.each(['', '\r', '""', null])("a user and a password of %j leave the URL's in place", (blank) => {
  const options = optionsFor('redis://app:hunter2@host', { username: blank, password: blank })
  expect(options).toMatchObject({ username: 'app', password: 'hunter2' })
})

test('a bad REDIS_URL is refused by that name', () => {
  process.env.REDIS_URL = 'postgres://host'
  expect(() => optionsFor()).toThrow(/^REDIS_URL must be/)
})

test("lists of addresses may be text, and a Cluster's options are sorted from its nodes'", () => {
  expect(optionsFor(undefined, { sentinels: 'a:1, b:2', name: 'main' }).sentinels).toEqual([
    { host: 'a', port: 1 },
    { host: 'b', port: 2 },
  ])
  expect(optionsFor(undefined, { cluster: ['a:1'], password: 'p', tls: 'true', slotsRefreshTimeout: 7 })).toMatchObject(
    {
      slotsRefreshTimeout: 7,
      redisOptions: { password: 'p', tls: {} },
    },
  )
})

test('no argument is passed over in favour of REDIS_URL', async () => {
  const { url } = await startRedis()
  process.env.REDIS_URL = url
  expect(() => createRedis(new URL(`${url}/1`))).toThrow('URL must be text')
  expect(() => createRedis({ db: 1 }, { db: 2 })).toThrow('URL must be text')
  expect(() => createRedis({ url })).toThrow('createRedis(url, options)')
  expect(optionsFor(null, { db: 2 }).db).toBe(2)
})

test('a database that the server lacks is named, and database 0 is not used in its place', async () => {
  const { url } = await startRedis()
  const [redis, zero] = [createRedis(`${url}/99`), createRedis(url)]
  atEnd(() => Promise.all([redis.quit(), zero.quit()]))
  const board = leaderboard({ redis, name: 'scores', timeout: '10s' })
  await expect(board.add('a', 1)).rejects.toThrow('DB index is out of range')
  expect(await zero.dbsize()).toBe(0)
})

test('TLS to a server without it is among the causes named', async () => {
  const { port } = await startRedis()
  const redis = createRedis(`rediss://127.0.0.1:${port}`)
  atEnd(() => redis.quit())
  await expect(leaderboard({ redis, name: 'scores' }).add('a', 1)).rejects.toThrow('TLS (rediss://)')
})

test('a frozen connection is let go of soon after it is closed', async () => {
  const server = await startRedis()
  const redis = createRedis(server.url)
  await redis.ping()
  server.child.kill('SIGSTOP')
  jest.useFakeTimers()
  redis.disconnect()
  jest.advanceTimersByTime(100)
  jest.useRealTimers()
  expect(redis.stream.destroyed).toBe(true)
})
