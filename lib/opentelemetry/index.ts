import { AsyncLocalStorage } from 'node:async_hooks'
import { subscribe, unsubscribe } from 'node:diagnostics_channel'
import { type Attributes, context, metrics, type ObservableResult, SpanStatusCode, trace } from '@opentelemetry/api'
import { Pipeline } from '../redis/pipeline'
import { KitError } from '../shared/errors'
import type { KitEvents } from '../shared/events'
import { performance } from '../shared/timers'
import { setObserver, type TracedOperation } from '../shared/tracing'

const SCOPE = 'express-redis-kit'
const DURATION_BUCKETS = [0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10]

/**
 * The results of the cache lookups of the kit's innermost operation. OpenTelemetry's context cannot carry them, because
 * it works only in an app that has set up tracing.
 */
const lookupsOfOperation = new AsyncLocalStorage<Set<string>>()

type Listeners = { [Name in keyof KitEvents]?: (message: KitEvents[Name]) => void }

let stopRunning: (() => void) | undefined

/**
 * Reports session, limit and cache operations to OpenTelemetry, as spans and metrics. Call it after the SDK has started.
 * Returns the function that stops it.
 * @example
 * sdk.start()
 * instrument()
 */
export function instrument(): () => void {
  stopRunning?.()
  const listeners = Object.entries(countEvents()) as [string, (message: unknown) => void][]
  for (const [name, listener] of listeners) subscribe(name, listener)
  const openBreakers = metrics
    .getMeter(SCOPE)
    .createObservableUpDownCounter('erk.redis.open_breakers', { description: 'Outages that go on now' })
  openBreakers.addCallback(observeOutages)
  setObserver(createObserver())
  const stop = () => {
    for (const [name, listener] of listeners) unsubscribe(name, listener)
    openBreakers.removeCallback(observeOutages)
    if (stopRunning === stop) setObserver(undefined)
  }
  stopRunning = stop
  return stop
}

function observeOutages(result: ObservableResult): void {
  result.observe(Pipeline.all().reduce((sum, { outageCount }) => sum + outageCount, 0))
}

function createObserver() {
  const tracer = trace.getTracer(SCOPE)
  const durations = metrics.getMeter(SCOPE).createHistogram('erk.operation.duration', {
    description: 'How long session, limit and cache operations take',
    unit: 's',
    advice: { explicitBucketBoundaries: DURATION_BUCKETS },
  })

  return async <Result>({ name, outcome }: TracedOperation<Result>, work: () => Promise<Result>): Promise<Result> => {
    const startedAt = performance.now()
    const span = tracer.startSpan(name)
    const lookups = new Set<string>()
    const attributes: Attributes = { 'erk.operation': name }
    try {
      const result = await context.with(trace.setSpan(context.active(), span), () =>
        lookupsOfOperation.run(lookups, work),
      )
      attributes['erk.outcome'] = outcome?.(result) ?? (lookups.size > 1 ? 'mixed' : ([...lookups][0] ?? 'ok'))
      return result
    } catch (error) {
      // The message is left out, because an error from the app's loader may quote its data.
      attributes['error.type'] = error instanceof KitError ? error.code : ((error as Error | null)?.name ?? '_OTHER')
      attributes['erk.outcome'] = 'error'
      span.setStatus({ code: SpanStatusCode.ERROR })
      throw error
    } finally {
      span.setAttributes(attributes).end()
      durations.record((performance.now() - startedAt) / 1000, attributes)
    }
  }
}

function countEvents(): Listeners {
  const meter = metrics.getMeter(SCOPE)
  const counter = (name: string, description: string) => meter.createCounter(name, { description })
  const lookups = counter('erk.cache.lookups', 'Hits, stale hits and misses')
  const denials = counter('erk.rate_limit.denials', 'Requests that a limit denied')
  const revocations = counter('erk.session.revocations', 'Logouts')
  const outages = counter('erk.redis.outages', 'Outages of Redis that have begun')

  function countLookup(cache: 'data' | 'response', outcome: string, route?: string): void {
    lookups.add(1, { 'erk.cache': cache, 'erk.outcome': outcome, ...(route && { 'http.route': route }) })
    lookupsOfOperation.getStore()?.add(outcome)
  }

  return {
    'express-redis-kit:cache:hit': ({ stale }) => countLookup('data', stale ? 'stale' : 'hit'),
    'express-redis-kit:cache:miss': () => countLookup('data', 'miss'),
    'express-redis-kit:response-cache:hit': ({ stale, route }) =>
      countLookup('response', stale ? 'stale' : 'hit', route),
    'express-redis-kit:response-cache:miss': ({ route }) => countLookup('response', 'miss', route),
    'express-redis-kit:rate-limit:denied': ({ limiter, limit, dryRun }) =>
      denials.add(1, { 'erk.limiter': limiter, 'erk.limit': limit, 'erk.dry_run': dryRun }),
    'express-redis-kit:session:revoked': ({ reason }) => revocations.add(1, { 'erk.reason': reason }),
    'express-redis-kit:redis:outage': () => outages.add(1),
  }
}
