const fs = require('node:fs')
const path = require('node:path')
const { installOutbox } = require('express-redis-kit/postgres')
const { Pool } = require('pg')
const { COMMANDS } = require('../../dist/cli/doctor/command-checks')
const { startPostgres } = require('../../scripts/servers')
const support = require('../support')
const { startLastTagProxy } = require('../topologies/last-tag-proxy')
const standIns = require('../topologies/stand-ins')

const { checkout, emptyFolder, plainClient, selfSignedCertificate, startCluster, startProxy, startRedis, until } =
  support
const { startOneNodeCluster, startRedisWithout, startShardedTwemproxy, startShards, withProgram } = standIns

const PROMISES = [
  'a logout is final',
  'a limit is exact',
  'an invalidation is final',
  'one load per cold key',
  'no request hangs',
]
const MANUAL_ACL = fs
  .readFileSync(path.join(checkout, 'docs/operations.md'), 'utf8')
  .match(/^ACL SETUSER app (.*?)```/ms)[1]
  .trim()
  .split(/\s+/)

const command = support.runCommand

/** The checks by name, and `others`: the status of each that did not pass. The timeout suits a loaded machine. */
async function doctor(url, args = [], env = {}) {
  const { code, stdout, stderr } = await command(['doctor', url, '--json', '--timeout', '2s', ...args], env)
  const { ok, checks } = JSON.parse(stdout)
  const failed = checks.filter(({ status }) => status === 'fail')
  expect([code, ok]).toEqual(failed.length ? [1, false] : [0, true])
  expect(failed.filter(({ fix }) => !fix)).toEqual([])
  expect(stdout + stderr).not.toMatch('hunter2')
  const others = checks.filter(({ status }) => status !== 'pass').map(({ name, status }) => [name, status])
  return { ...Object.fromEntries(checks.map((check) => [check.name, check])), others: Object.fromEntries(others) }
}

test('on a sound server it prints a passing line for each check, and leaves only expiring keys of its own', async () => {
  const { url, port } = await startRedis({ args: ['--requirepass', 'hunter2'] })
  const admin = plainClient(url, { password: 'hunter2' })
  await admin.set('erk:s1:{mine}', 'untouched')
  const settings = await admin.config('GET', '*')

  const { code, stdout, stderr } = await command(['doctor', '--timeout=2s'], {
    REDIS_URL: `redis://:hunter2@127.0.0.1:${port}`,
  })
  const lines = stdout
    .trim()
    .split('\n')
    .map((line) => line.split(/ {2,}/).slice(0, 2))
  const names = `connection, version, topology, key routing, round trip, eviction policy, persistence, replicas, ACL,
    scripts, CLIENT TRACKING, WAIT`.split(/,\s+/)
  expect(lines).toEqual([...names, ...PROMISES].map((name) => ['pass', name]))
  expect([code, stderr, stdout.includes('hunter2')]).toEqual([0, '', false])

  const keys = (await admin.keys('*')).filter((key) => key !== 'erk:s1:{mine}')
  expect([...new Set(keys.map((key) => key.split(':', 2).join(':')))]).toEqual([
    expect.stringMatching(/^erk:doctor-\w{16}$/),
  ])
  const ttls = await Promise.all(keys.map((key) => admin.ttl(key)))
  expect(ttls.filter((ttl) => ttl === -1 || ttl > 600)).toEqual([])
  expect([await admin.get('erk:s1:{mine}'), await admin.config('GET', '*')]).toEqual(['untouched', settings])
  expect(await admin.info('commandstats')).not.toMatch(/cmdstat_(flush|script|debug|config\|set|acl)/)
})

test('it warns of eviction and of snapshots alone, and has a replica confirm a write', async () => {
  const master = await startRedis({ config: 'save 3600 1\nmaxmemory-policy allkeys-lru\nrepl-diskless-sync-delay 0' })
  const replica = await startRedis({ args: ['--replicaof', master.host, `${master.port}`] })
  const replicaAdmin = plainClient(replica.url)
  await until(async () => /link_status:up/.test(await replicaAdmin.info('replication')))
  const found = await doctor(master.url)
  expect(found.others).toEqual({ 'eviction policy': 'warn', persistence: 'warn' })
  expect(found.WAIT.detail).toMatch('a replica confirms')
  expect((await doctor(replica.url)).replicas).toMatchObject({ status: 'fail', fix: "Use the primary's address" })
})

test('it holds the round trip against the timeout', async () => {
  const proxy = await startProxy(await startRedis())
  proxy.latency = 60
  const found = await doctor(proxy.url, ['--timeout', '50ms'])
  expect(found.others).toEqual({ 'round trip': 'fail' })
  expect(found['round trip'].fix).toMatch('raise timeout')
})

test("it finds the whole Cluster from one node's URL", async () => {
  const { nodes } = await startCluster()
  const found = await doctor(nodes[1].url)
  expect([found.others, found.topology.detail]).toEqual([{}, expect.stringMatching('Cluster of 3 masters')])
})

test('it recognises shards behind one address', async () => {
  const found = await doctor((await startOneNodeCluster()).url)
  expect([found.others, found.topology.detail]).toEqual([{}, expect.stringMatching('sharded behind one address')])
})

test("it asks for hashTag: 'last' where that is needed, and passes with it", async () => {
  const { url } = await startLastTagProxy(await startShards())
  expect((await doctor(url))['key routing']).toMatchObject({
    status: 'fail',
    fix: expect.stringMatching("hashTag: 'last'"),
  })
  const found = await doctor(url, ['--hash-tag', 'last'])
  expect(found.others).toEqual({ persistence: 'unknown', 'CLIENT TRACKING': 'warn' })
})

withProgram('nutcracker')('twemproxy', () => {
  test('with hash_tag the promises hold, and it names the settings and what is lacking', async () => {
    const found = await doctor((await startShardedTwemproxy({ hash_tag: '"{}"' })).url)
    expect(found.others).toEqual({ topology: 'warn', persistence: 'unknown', 'CLIENT TRACKING': 'warn', WAIT: 'warn' })
    expect(found.topology.fix).toMatch('enableReadyCheck: false')
  })

  test('without hash_tag it fails', async () => {
    const found = await doctor((await startShardedTwemproxy()).url)
    expect(found['key routing']).toMatchObject({ status: 'fail', fix: expect.stringMatching('hash_tag') })
  })
})

describe('an ACL', () => {
  async function doctorAs(...rules) {
    const { url, port } = await startRedis()
    await plainClient(url).acl('SETUSER', 'app', ...MANUAL_ACL, '>hunter2', ...rules)
    return doctor(`redis://app:hunter2@127.0.0.1:${port}`)
  }

  test("the manual's user passes, and what it may not ask is unknown", async () => {
    expect((await doctorAs()).others).toEqual({ persistence: 'unknown' })
    const { others } = await doctorAs('-info', '-client', '-wait')
    const forbidden = ['version', 'eviction policy', 'persistence', 'replicas', 'CLIENT TRACKING', 'WAIT']
    expect(others).toEqual(Object.fromEntries(forbidden.map((name) => [name, 'unknown'])))
  })

  test('a missing grant is named', async () => {
    expect((await doctorAs('-unlink', '-pfadd')).ACL).toMatchObject({ status: 'fail', fix: 'Grant +pfadd +unlink' })
    expect((await doctorAs('-evalsha')).others).toMatchObject({ ACL: 'fail', scripts: 'fail' })
  })

  test("every command of the manual's is tried", () => {
    const triedOtherwise =
      'eval evalsha set ping info select subscribe wait client|setname client|id client|tracking'.split(' ')
    const tried = [...COMMANDS.map((words) => words.split(' ')[0].toLowerCase()), ...triedOtherwise]
    expect(MANUAL_ACL.filter((rule) => rule.startsWith('+') && !tried.includes(rule.slice(1)))).toEqual([])
  })
})

test('a server that lacks commands fails for the needed ones, and warns of the others', async () => {
  const found = await doctor((await startRedisWithout('GETEX', 'HRANDFIELD', 'WAIT', 'CONFIG')).url)
  expect(found.scripts.detail).toMatch('too old, or lacks GETEX, HRANDFIELD')
  expect(found.others).toMatchObject({ scripts: 'fail', WAIT: 'warn', persistence: 'unknown' })
})

test('it says why it cannot connect', async () => {
  const certificate = selfSignedCertificate()
  const [guarded, frozen, secure] = await Promise.all([
    startRedis({ args: ['--requirepass', 'another'] }),
    startRedis(),
    startRedis({ args: certificate.args }),
  ])
  frozen.child.kill('SIGSTOP')
  const causes = [
    [path.join(emptyFolder(), 'no-server.sock'), /ENOENT/],
    [`redis://:hunter2@127.0.0.1:${guarded.port}`, /WRONGPASS/],
    [guarded.url, /NOAUTH/],
    [frozen.url, /no answer/],
    [`rediss://127.0.0.1:${secure.port}`, /self.signed/],
  ]
  for (const [url, cause] of causes)
    expect((await doctor(url)).connection).toMatchObject({ status: 'fail', detail: expect.stringMatching(cause) })

  const caFile = path.join(emptyFolder(), 'ca.pem')
  fs.writeFileSync(caFile, certificate.ca)
  expect((await doctor(causes.at(-1)[0], [], { NODE_EXTRA_CA_CERTS: caFile })).others).toEqual({})
})

test('it checks the outbox if DATABASE_URL is set', async () => {
  const [redis, postgres] = await Promise.all([startRedis(), startPostgres()])
  const pool = new Pool({ connectionString: postgres.url })
  await pool.query('CREATE TABLE products (id int PRIMARY KEY)')
  await installOutbox(pool, { products: ['product:{id}'] })
  await pool.end()
  const found = await doctor(redis.url, [], { DATABASE_URL: postgres.url })
  expect([found.others, found['outbox triggers'].status]).toEqual([{}, 'pass'])

  const wrongPassword = postgres.url.replace(/:\w+@/, ':hunter2@')
  expect((await doctor(redis.url, [], { DATABASE_URL: wrongPassword })).others).toEqual({ outbox: 'fail' })
})

test.each([
  [[], 'Give a command'],
  [['redis://:hunter2@host'], 'no such command'],
  [['doctor'], 'set REDIS_URL'],
  [['doctor', 'http://:hunter2@host'], 'The URL must be like redis://'],
  [['doctor', '--redis://:hunter2@host'], 'Unknown option'],
  [['doctor', 'redis://:hunter2@host.invalid', '--timeout', 'soon'], '--timeout must be'],
])('the arguments %j get the usage', async (args, message) => {
  const { code, stdout, stderr } = await command(args)
  expect([code, stdout]).toEqual([2, ''])
  expect(stderr).toMatch(message)
  expect(stderr).toMatch('Usage:')
  expect(stderr).not.toMatch('hunter2')
})

test('keys that a full Redis evicts at once are no verdict on routing', async () => {
  const { url } = await startRedis({ args: ['--maxmemory', '1', '--maxmemory-policy', 'allkeys-lru'] })
  expect((await doctor(url)).others).toMatchObject({ 'key routing': 'unknown', scripts: 'fail' })
})
