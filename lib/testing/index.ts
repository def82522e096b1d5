import { letClientsIgnoreFakeTimers } from './fake-timers'

export { signIn } from './sign-in'
export { startTestRedis, type TestRedis, type TestRedisOptions } from './start-test-redis'

letClientsIgnoreFakeTimers()
