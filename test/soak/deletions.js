// Logouts and invalidations in the middle of a fault, and the reads that show afterwards whether they held.
const { setTimeout: sleep } = require('node:timers/promises')
const { clock } = require('../support/kit-app')
const { call } = require('./client')
const { TIMEOUT_MS } = require('./deployment')
const { plan } = require('./plan')
const { groupBy, ofType } = require('./rules/history')

/** A deletion that has failed is tried again each second. */
const REPEAT_PATIENCE_MS = 2000
const PARALLEL_READS = 32

/**
 * Makes sessions and entries that the traffic leaves alone, so that no later deletion hides a lost one. Resolves with
 * the function that ends them, each by another means.
 */
async function prepareDeletions({ instances: [first, second], round, send }) {
  const name = (what) => `${round}-doomed-${what}.0`
  const [, , leaving] = await Promise.all(['all', 'team', 'own'].map((what) => send(second, plan.signIn(name(what)))))
  const entries = [
    ['value', name('key'), 'key'],
    ['late', name('tag'), 'tag'],
    ['page', name('path'), 'key'],
  ]
  for (const [kind, key] of [...entries, ['made', name('key')]]) await send(second, plan.get(kind, key, 'wait=5'))

  // A rejected logout may spare a younger session.
  await sleep(TIMEOUT_MS)
  // A sign-out must have loaded its session before Redis goes away.
  const gate = name('gate')
  const signingOut = leaving.credentials && send(first, plan.logout(leaving, `gate=${gate}`))
  await Promise.race([signingOut, call(first, 'GET', `/gates/${gate}/reached`)])
  const deletions = [
    plan.logoutAll(name('all')),
    plan.logoutBy(name('team')),
    ...entries.map((entry) => plan.invalidate(...entry)),
  ]
  return () =>
    Promise.all([signingOut, call(first, 'POST', `/gates/${gate}/open`), ...deletions.map((one) => send(first, one))])
}

/** Waits for the repeats, and reads every session and every invalidated entry again. Resolves with when it began to. */
async function readAgain({ instances, random, send }, operations) {
  await sleep(REPEAT_PATIENCE_MS)
  const settledAt = clock()
  const invalidated = new Set(ofType(operations, 'invalidate').map(({ key }) => key))
  const gets = ofType(operations, 'get').filter(
    ({ key, request }) => invalidated.has(key) && !request?.includes('gate='),
  )
  const reads = [
    ...operations.filter(({ credentials }) => credentials).map((signIn) => plan.read(signIn)),
    ...[...groupBy(gets, ({ kind, key, viewer }) => kind + key + viewer).values()].map(([get]) => ({ ...get })),
  ]
  const readOn = async () => {
    while (reads.length) await send(random.pick(instances), reads.pop())
  }
  await Promise.all(Array.from({ length: PARALLEL_READS }, readOn))
  return settledAt
}

module.exports = { prepareDeletions, readAgain }
