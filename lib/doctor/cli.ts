#!/usr/bin/env node
import { parseArgs } from 'node:util'
import { parseUrl } from '../redis/connect/url'
import { commonOptions } from '../redis/scoped-client'
import { clean } from '../shared/validate'
import type { Check } from './check'
import { checkPostgres, checkRedis } from './doctor'

const USAGE = `Usage: express-redis-kit doctor [redis-url] [options]

Checks that a deployment keeps the kit's promises. The URL defaults to REDIS_URL. If DATABASE_URL is set, the outbox is
checked too. It writes only expiring keys under a random prefix, and changes no setting.

  --json              print the result as JSON
  --timeout <time>    the app's timeout (default 500ms)
  --prefix <text>     the app's keyPrefix and prefix, if the ACL allows only those keys (default erk:)
  --hash-tag <which>  the app's hashTag: first or last (default first)

The exit code is 0 if no check failed, 1 if one did, and 2 for a mistake in the command.
`

const OPTIONS = {
  json: { type: 'boolean' },
  help: { type: 'boolean', short: 'h' },
  timeout: { type: 'string' },
  prefix: { type: 'string' },
  'hash-tag': { type: 'string' },
} as const

/** Resolves with what to print and the exit code. It rejects for a mistake in the command. */
async function main(): Promise<[output: string, exitCode: number]> {
  const { values, positionals } = parseArgs({ options: OPTIONS, allowPositionals: true })
  if (values.help) return [USAGE, 0]
  const [command, givenUrl, ...others] = positionals.map(clean)
  // No message quotes an argument, since it may hold a password.
  if (command !== 'doctor' || others.length > 0) throw new Error('The only command is doctor, with one URL at most')
  const url = givenUrl || clean(process.env.REDIS_URL ?? '')
  if (!url) throw new Error("Give Redis's URL, or set REDIS_URL")
  const server = parseUrl(url, givenUrl ? 'The URL' : 'REDIS_URL')
  const settings = {
    server,
    timeout: commonOptions.timeout(values.timeout, '--timeout'),
    prefix: commonOptions.prefix(values.prefix, '--prefix'),
    hashTag: commonOptions.hashTag(values['hash-tag'], '--hash-tag'),
  }
  const databaseUrl = clean(process.env.DATABASE_URL ?? '')

  const found = await Promise.all([checkRedis(settings), databaseUrl ? checkPostgres(databaseUrl) : []])
  const checks = found.flat().map((check) => ({ ...check, detail: hidePassword(check, server.password) }))
  const ok = checks.every(({ status }) => status !== 'fail')
  return [values.json ? `${JSON.stringify({ ok, checks }, null, 2)}\n` : formatLines(checks), ok ? 0 : 1]
}

/** A server or a proxy may quote the command that logged in. */
function hidePassword({ status, detail }: Check, password: string | undefined): string {
  return password && status !== 'pass' ? detail.replaceAll(password, '***') : detail
}

function formatLines(checks: Check[]): string {
  const width = Math.max(...checks.map(({ name }) => name.length))
  const format = ({ status, name, detail, fix }: Check) =>
    `${(status === 'fail' ? 'FAIL' : status).padEnd(7)}  ${name.padEnd(width)}  ${detail}${fix ? `. Fix: ${fix}` : ''}\n`
  return checks.map(format).join('')
}

// The process is ended by force, since a frozen server would keep its connections open.
main().then(
  ([output, exitCode]) => process.stdout.write(output, () => process.exit(exitCode)),
  (error: Error) => {
    const message = error.message.replace(/^(Unknown option) .*/s, '$1')
    process.stderr.write(`${message}\n\n${USAGE}`, () => process.exit(2))
  },
)
