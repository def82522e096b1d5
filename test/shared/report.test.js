const { createCache } = require('express-redis-kit')
const { startTestRedis, until } = require('../support')

test("the default warning shows the cause, without the cause's other fields", async () => {
  const warn = jest.spyOn(process, 'emitWarning').mockImplementation(() => {})
  const cache = createCache({ redis: (await startTestRedis()).redis })
  const loader = () => {
    throw Object.assign(new Error('the database is gone'), { parameters: ['hunter2'] })
  }
  const job = cache.keepFresh('k', loader, { every: '1h' })
  const [, { code, detail }] = await until(() => warn.mock.calls[0])
  await job.stop()
  warn.mockRestore()
  expect(code).toBe('ERK_LOAD_FAILED')
  expect(detail).toMatch(/^Cause: Error: the database is gone\n.*report\.test\.js/)
  expect(detail).not.toMatch('hunter2')
})
