const { metrics } = require('@opentelemetry/api')
const { MeterProvider, MetricReader } = require('@opentelemetry/sdk-metrics')
const { createCache } = require('express-redis-kit')
const { instrument } = require('express-redis-kit/opentelemetry')
const { atEnd, startTestRedis } = require('../support')

const reader = new (class extends MetricReader {
  async onShutdown() {}
  async onForceFlush() {}
})()
metrics.setGlobalMeterProvider(new MeterProvider({ readers: [reader] }))

async function pointsOf(name) {
  const [scope] = (await reader.collect()).resourceMetrics.scopeMetrics
  return scope.metrics.find(({ descriptor }) => descriptor.name === name).dataPoints
}

test('cache operations have their outcomes in an app that has metrics and no tracing', async () => {
  atEnd(instrument())
  const cache = createCache({ redis: (await startTestRedis()).redis })
  for (const _outcome of ['miss', 'hit']) await cache.getOrLoad('k', () => 1)
  const points = await pointsOf('erk.operation.duration')
  expect(points.map(({ attributes }) => attributes['erk.outcome'])).toEqual(['miss', 'hit'])
})

test('open_breakers counts an outage that began before instrument(), until it ends or the client closes', async () => {
  const { redis, cut, restore, stop } = await startTestRedis()
  const cache = createCache({ redis, onError() {} })
  const openBreakers = async () => (await pointsOf('erk.redis.open_breakers'))[0].value
  await cut()
  await cache.getOrLoad('k', () => 1)
  atEnd(instrument())
  expect(await openBreakers()).toBe(1)
  await restore()
  expect(await openBreakers()).toBe(0)
  await cut()
  await cache.getOrLoad('k', () => 1)
  expect(await openBreakers()).toBe(1)
  await stop()
  expect(await openBreakers()).toBe(0)
})
