// The checks of the Postgres outbox.

import { randomBytes } from 'node:crypto'
import type { Pool, PoolClient } from 'pg'
import {
  GRANT_FIX,
  GRANTEE_NAME,
  OUTBOX,
  OUTBOX_FUNCTIONS,
  POLICY_FIX,
  REPLICA_TRIGGER,
  ROWS_ARE_HIDDEN,
  UNWANTED_GRANTS,
} from '../../postgres/outbox/table'
import { execute, isBehindPooler, select } from '../../postgres/query'
import { withTimeout } from '../../shared/async'
import { type Check, type Finding, fail, pass, unknown, warn } from './check'

const INSTALL_FIX = "Run installOutbox() again, as the outbox's owner"
/** A relay that keeps up leaves fewer rows than this. The count stops here, so that it stays quick. */
const MAX_BACKLOG_ROWS = 10_000
const NOTIFY_WAIT_MS = 2000

/** Checks the outbox as the pool's role. It changes nothing, and never rejects. */
export async function checkOutbox(pool: Pool): Promise<Check[]> {
  let client: PoolClient | undefined
  try {
    // Without a listener, a lost connection would end the process. The error is not lost: the next query fails too.
    client = (await pool.connect()).on('error', () => {})
    const outbox = { name: 'outbox', ...(await checkInstalled(client).catch(toUnknown)) }
    if (outbox.status === 'unknown' || !(await isTrue(client, `to_regclass('${OUTBOX}') IS NOT NULL`))) return [outbox]
    const results = [outbox]
    for (const [name, check] of Object.entries(CHECKS)) {
      results.push({ name, ...(await check(client).catch(toUnknown)) })
    }
    return results
  } catch (error) {
    const detail = `Postgres cannot be reached: ${toUnknown(error as Error).detail}`
    return [{ name: 'outbox', ...fail(detail, 'Check the address, the password and the TLS settings') }]
  } finally {
    // The connection is closed, since it may be listening.
    client?.release(true)
  }
}

const CHECKS = {
  'outbox triggers': checkTriggers,
  'outbox privileges': checkPrivileges,
  'outbox row security': checkRowSecurity,
  'outbox backlog': checkBacklog,
  'outbox LISTEN': checkListen,
}

async function checkInstalled(client: PoolClient): Promise<Finding> {
  if (await isTrue(client, `to_regclass('${OUTBOX}') IS NULL`)) {
    const [schema] = await distinct(
      client,
      `SELECT relnamespace::regnamespace FROM pg_class WHERE relname = '${OUTBOX}'`,
    )
    if (!schema) return pass('not installed, and only invalidateFromPostgres() needs it')
    const fix = `Put ${schema} on the search path of the relay's role, and grant it USAGE`
    return warn(`installed in the schema ${schema}, where this role does not find it`, fix)
  }
  const isCurrent = `EXISTS (SELECT FROM pg_trigger
    WHERE (tgrelid, tgname, tgenabled) = ('${OUTBOX}'::regclass, '${REPLICA_TRIGGER}', 'R'))`
  if (await isTrue(client, isCurrent)) return pass('installed and current')
  return warn('installed by an earlier version, and unsafe on a subscriber', INSTALL_FIX)
}

async function checkTriggers(client: PoolClient): Promise<Finding> {
  // A table with one of the two triggers needs both. A partition gets its TRUNCATE trigger only from an install.
  const tables = await select<{ name: string; enabled: number; always: number }>(
    client,
    `SELECT tgrelid::regclass AS name, count(*) FILTER (WHERE tgenabled IN ('A', 'O')) AS enabled,
      count(*) FILTER (WHERE tgenabled = 'A') AS always
    FROM pg_trigger JOIN (${OUTBOX_FUNCTIONS}) AS functions ON functions.oid = tgfoid
    WHERE tgname IN ('${OUTBOX}', '${OUTBOX}_truncate') GROUP BY tgrelid ORDER BY tgrelid::regclass::text`,
  )
  const broken = tables.filter(({ enabled }) => enabled < 2).map(({ name }) => name)
  const originOnly = tables.filter(({ always }) => always < 2).map(({ name }) => name)
  const fix = 'Run installOutbox() again with those tables'
  if (broken.length) return fail(`missing or disabled on ${broken.join(', ')}`, fix)
  if (originOnly.length) return warn(`blind to replication on ${originOnly.join(', ')}`, fix)
  if (!tables.length) return warn('no table is watched', 'Give installOutbox() your tables')
  return pass(`enabled on ${tables.length === 1 ? tables[0]?.name : `${tables.length} tables`}`)
}

async function checkPrivileges(client: PoolClient): Promise<Finding> {
  const unwanted = await distinct(client, `SELECT ${GRANTEE_NAME} FROM (${UNWANTED_GRANTS}) AS grants`)
  if (unwanted.length) {
    return fail(`default privileges open the outbox to ${unwanted.join(', ')}`, INSTALL_FIX)
  }
  const canRelay = `has_table_privilege('${OUTBOX}', 'SELECT') AND has_table_privilege('${OUTBOX}', 'DELETE')`
  if (!(await isTrue(client, canRelay))) return warn('this role cannot run the relay', GRANT_FIX)
  const writers = await distinct(
    client,
    `SELECT ${GRANTEE_NAME} FROM pg_class, aclexplode(relacl)
    WHERE oid = '${OUTBOX}'::regclass AND grantee <> relowner AND privilege_type NOT IN ('SELECT', 'DELETE')`,
  )
  if (!writers.length) return pass('only the owner is granted the right to add rows')
  const fix = `Unless that is meant, run REVOKE ALL ON ${OUTBOX} FROM ${writers.join(', ')}`
  return warn(`${writers.join(', ')} can write to the outbox, and so clear the cache`, fix)
}

async function checkRowSecurity(client: PoolClient): Promise<Finding> {
  if (await isTrue(client, ROWS_ARE_HIDDEN)) {
    return fail('row-level security can hide rows from this role', POLICY_FIX)
  }
  const isForced = `SELECT relrowsecurity AND relforcerowsecurity FROM pg_class WHERE oid = '${OUTBOX}'::regclass`
  if (await isTrue(client, isForced)) {
    const detail = 'it is forced, so writes to watched tables fail unless a policy lets the owner insert'
    return warn(detail, `Run ALTER TABLE ${OUTBOX} NO FORCE ROW LEVEL SECURITY`)
  }
  return pass('this role sees every row')
}

async function checkBacklog(client: PoolClient): Promise<Finding> {
  if (await isTrue(client, ROWS_ARE_HIDDEN)) return unknown('row-level security can hide rows')
  const [rows] = await distinct(
    client,
    `SELECT count(*) FROM (SELECT FROM ${OUTBOX} LIMIT ${MAX_BACKLOG_ROWS}) AS waiting`,
  )
  if (Number(rows) < MAX_BACKLOG_ROWS) return pass(`rows waiting: ${rows}`)
  const fix = 'Check that invalidateFromPostgres() runs, and what its onError is told'
  return warn(`rows waiting: ${rows} or more`, fix)
}

async function checkListen(client: PoolClient): Promise<Finding> {
  if (await isBehindPooler(client)) {
    const fix = 'To invalidate sooner, give the relay a direct connection, or listen: true if the pooler keeps sessions'
    return warn('a pooler or proxy is in the way, so the relay polls', fix)
  }
  // The channel is the check's own, so that no relay is woken.
  const channel = `erk_doctor_${randomBytes(8).toString('hex')}`
  const heard = new Promise<boolean>((resolve) => client.once('notification', () => resolve(true)))
  await execute(client, `LISTEN ${channel}`)
  await execute(client, `NOTIFY ${channel}`)
  if (await withTimeout(heard, NOTIFY_WAIT_MS, () => false)) return pass('notifications arrive')
  return warn('a notification did not arrive', 'Give the relay listen: false')
}

/** Evaluates an SQL condition. */
async function isTrue(client: PoolClient, condition: string): Promise<boolean> {
  return (await select(client, `SELECT WHERE (${condition})`)).length > 0
}

/** The distinct values of a query with one column, in order. */
async function distinct(client: PoolClient, query: string): Promise<string[]> {
  const sql = `SELECT DISTINCT value::text FROM (${query}) AS found (value) ORDER BY 1`
  return (await select<{ value: string }>(client, sql)).map(({ value }) => value)
}

function toUnknown({ message, code }: NodeJS.ErrnoException): Finding {
  return unknown(message || String(code))
}
