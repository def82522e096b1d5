import { fixedWindow } from './fixed-window'
import { slidingCounter } from './sliding-counter'
import { slidingLog } from './sliding-log'
import { tokenBucket } from './token-bucket'

export const algorithms = {
  'fixed-window': fixedWindow,
  'sliding-log': slidingLog,
  'sliding-counter': slidingCounter,
  'token-bucket': tokenBucket,
}

export type AlgorithmName = keyof typeof algorithms
