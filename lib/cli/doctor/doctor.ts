import { randomBytes } from 'node:crypto'
import { duplicate } from '../../redis/connect/duplicate'
import type { ClientSettings } from '../../redis/connect/options'
import { commonOptions, ScopedClient } from '../../redis/scoped-client'
import { describeAddress, describeServer } from '../../redis/topology'
import { withTimeout } from '../../shared/async'
import { clean, parseOptions } from '../../shared/validate'
import { type Command, hidePassword } from '../command'
import { connect } from '../connect'
import { type Check, describeError, type Finding, fail, pass, runCheck, type Target, unknown } from './check'
import { checkCommands, checkTracking, checkWait } from './command-checks'
import { checkOutbox } from './outbox-checks'
import { checkDeadlines, checkInvalidations, checkLimits, checkLoads, checkLogouts } from './promise-checks'
import { checkRoundTrip, checkRouting, checkTopology } from './route-checks'
import { checkEviction, checkPersistence, checkReplicas, checkVersion, readServers, worstOf } from './server-checks'

/** The workloads get at least this timeout, so that only the check of the round trip judges speed. */
const MIN_WORKLOAD_TIMEOUT_MS = 3000
const POSTGRES_TIMEOUT_MS = 4000

/** The app's own settings. */
interface DoctorSettings {
  server: ClientSettings['server']
  prefix: string
  hashTag: 'first' | 'last'
  timeout: number
}

export const doctor: Command = {
  usage: 'doctor [URL]',
  summary: "Checks that a deployment keeps the kit's promises",
  details:
    'If DATABASE_URL is set, the outbox is checked too.\nIt writes only expiring keys under a random prefix, and changes no setting.',
  options: {
    timeout: { value: 'TIME', help: "the app's timeout (default 500ms)" },
    'hash-tag': { value: 'WHICH', help: "the app's hashTag: first or last (default first)" },
  },
  async run({ server, prefix, timeout, values }) {
    const hashTag = commonOptions.hashTag(values['hash-tag'], '--hash-tag')
    const databaseUrl = clean(process.env.DATABASE_URL ?? '')
    const found = await Promise.all([
      checkRedis({ server, prefix, hashTag, timeout: commonOptions.timeout(timeout, '--timeout') }),
      databaseUrl ? checkPostgres(databaseUrl) : [],
    ])
    const checks = found
      .flat()
      .map((check) => (check.status === 'pass' ? check : { ...check, detail: hidePassword(check.detail, server) }))
    const ok = checks.every(({ status }) => status !== 'fail')
    const width = Math.max(...checks.map(({ name }) => name.length))
    const format = ({ status, name, detail, fix }: Check) =>
      `${(status === 'fail' ? 'FAIL' : status).padEnd(7)}  ${name.padEnd(width)}  ${detail}${fix ? `. Fix: ${fix}` : ''}`
    return { json: { ok, checks }, lines: checks.map(format), hasFailed: !ok }
  },
}

async function checkRedis({ server, prefix: appPrefix, hashTag, timeout }: DoctorSettings): Promise<Check[]> {
  // The keys lie under the app's prefix, since an ACL may allow no other.
  const prefix = `${appPrefix}doctor-${randomBytes(8).toString('hex')}:`
  try {
    const { client, refusesHandshake } = await connect(server, prefix)
    const workloadTimeout = Math.max(timeout, MIN_WORKLOAD_TIMEOUT_MS)
    const common = { redis: client, prefix, hashTag, timeout: workloadTimeout, onError() {} }
    const connection = pass(`${describeAddress(client)}${server.tls ? ', over TLS' : ''}`)
    return [{ name: 'connection', ...connection }, ...(await runChecks({ client, refusesHandshake, timeout, common }))]
  } catch (error) {
    const fix = 'Check that Redis runs, and the address, password and TLS (rediss://). NODE_EXTRA_CA_CERTS adds a CA'
    return [{ name: 'connection', ...fail(`${describeServer(server)}: ${describeError(error)}`, fix) }]
  }
}

async function runChecks(target: Target): Promise<Check[]> {
  // This comes first, while nothing else is on the way to Redis.
  const roundTrip = await runCheck('round trip', () => checkRoundTrip(target))
  const settings = parseOptions('doctor', target.common, commonOptions)
  const redis = new ScopedClient(settings)
  const other = duplicate(target.client)
  const servers = readServers(target, redis)
  const commands = checkCommands(redis)

  const checks: Record<string, () => Promise<Finding>> = {
    version: async () => worstOf(await servers, checkVersion),
    topology: async () => checkTopology(target, await servers),
    'key routing': () => checkRouting(settings),
    'round trip': async () => roundTrip,
    'eviction policy': async () => worstOf(await servers, checkEviction),
    persistence: async () => worstOf(await servers, checkPersistence),
    replicas: async () => worstOf(await servers, checkReplicas),
    ACL: async () => (await commands).acl,
    scripts: async () => (await commands).scripts,
    'CLIENT TRACKING': () => checkTracking(settings),
    WAIT: async () => checkWait(redis, await servers),
    'a logout is final': () => checkLogouts(target, other),
    'a limit is exact': () => checkLimits(target, other),
    'an invalidation is final': () => checkInvalidations(target, other),
    'one load per cold key': () => checkLoads(target, other),
    'no request hangs': () => checkDeadlines(target),
  }
  return Promise.all(Object.entries(checks).map(([name, check]) => runCheck(name, check)))
}

async function checkPostgres(connectionString: string): Promise<Check[]> {
  const only = (finding: Finding) => [{ name: 'outbox', ...finding }]
  if (/^(?!postgres|pg:|socket:)[\w+]+:/i.test(connectionString))
    return only(unknown('DATABASE_URL does not name a Postgres database'))
  // pg is an optional peer, so it is loaded only now.
  const pg = await import('pg').catch(() => undefined)
  if (!pg) return only({ ...unknown('the package pg is not installed'), fix: 'Run npm install pg' })
  const pool = new pg.default.Pool({ connectionString, connectionTimeoutMillis: POSTGRES_TIMEOUT_MS })
  pool.on('error', () => {})
  const tooSlow = () => only(fail('Postgres stopped answering', 'Check its load and locks, and the network'))
  return withTimeout<Check[]>(checkOutbox(pool), POSTGRES_TIMEOUT_MS * 3, tooSlow)
}
