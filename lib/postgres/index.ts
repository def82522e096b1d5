export { type PostgresSessionsOptions, postgresSessions } from './sessions'
