export { installOutbox, removeOutbox } from './outbox'
export { type OutboxTables, outboxSql } from './outbox-sql'
export { invalidateFromPostgres, type Relay, type RelayOptions } from './relay'
export { type PostgresSessionsOptions, postgresSessions } from './sessions'
