export { ipKeyGenerator } from './client-key'
export { createLimiter, type Limiter, type LimiterOptions, type LimitResult } from './create-limiter'
export { rateLimit } from './middleware'
export type { RateLimitInfo, RateLimitOptions, RateLimitRequestHandler } from './options'
