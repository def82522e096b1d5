export { type Leaderboard, type LeaderboardOptions, leaderboard } from './leaderboard'
export { type UniqueCounter, type UniqueCounterOptions, uniqueCounter } from './unique-counter'
export { type WriteBehind, type WriteBehindBatch, type WriteBehindOptions, writeBehind } from './write-behind'
