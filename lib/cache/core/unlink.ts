import type { ScopedClient } from '../../redis/scoped-client'
import { dropLocalCopies } from './read/local-tier'

/** Deletes one key and its local copies. That works on a full Redis, and in a slot that Cluster is moving. */
export async function unlink(redis: ScopedClient, key: string): Promise<void> {
  await redis.unlink(key).finally(() => dropLocalCopies(key))
}
