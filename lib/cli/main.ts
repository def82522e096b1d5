#!/usr/bin/env node
// Reads the command line, runs one command and prints its result.
import { type ParseArgsConfig, parseArgs } from 'node:util'
import { parseUrl } from '../redis/connect/url'
import { commonOptions } from '../redis/scoped-client'
import type { KitError } from '../shared/errors'
import { performance, sleep } from '../shared/timers'
import { clean } from '../shared/validate'
import { cache } from './cache'
import { type Command, type Options, type Result, UsageError } from './command'
import { doctor } from './doctor/doctor'
import { limits } from './limits'
import { escapeControls } from './output'
import { sessions } from './sessions'
import { status } from './status'

const COMMANDS = [status, ...sessions, ...limits, ...cache, doctor]
const MIN_WATCH_INTERVAL_MS = 2000

const COMMON_OPTIONS: NonNullable<Command['options']> = {
  redis: { value: 'URL', help: 'the master, or any node of a Cluster (default REDIS_URL)' },
  prefix: { value: 'TEXT', help: "the app's keyPrefix and prefix together (default erk:)" },
  timeout: { value: 'TIME', help: 'how long Redis may be silent (default 5s)' },
  json: { help: 'print the result as JSON' },
  help: { help: 'show the help of a command' },
}

const wordsOf = ({ usage }: Command) => usage.split(' ').filter((word) => /^[a-z]/.test(word))
const argumentsOf = ({ usage }: Command) => usage.split(' ').filter((word) => !/^[a-z]/.test(word))

/** Resolves with the exit code. No message quotes a word that was not understood, since that may hold a password. */
async function main(): Promise<number> {
  const allOptions = Object.assign({}, COMMON_OPTIONS, ...COMMANDS.map(({ options }) => options))
  const { values, positionals } = parseCommandLine(allOptions)
  const command = COMMANDS.find((one) => wordsOf(one).every((word, index) => positionals[index] === word))
  if (!command) {
    const group = COMMANDS.filter((one) => wordsOf(one)[0] === positionals[0])
    const help = describeCommands(group.length ? group : COMMANDS)
    if (values.help) return print(process.stdout, help, 0)
    return print(process.stderr, [positionals.length ? 'There is no such command.' : 'Give a command.', '', ...help], 2)
  }
  if (values.help) return print(process.stdout, describeCommand(command), 0)

  try {
    const args = positionals.slice(wordsOf(command).length)
    const options = readOptions(command, values, args)
    for (;;) {
      const startedAt = performance.now()
      const result = await command.run(options, ...args)
      if (values.watch && !values.json && process.stdout.isTTY) console.clear()
      const exitCode = await printResult(result, values)
      if (!values.watch) return exitCode
      // A long scan leaves Redis alone for twice as long.
      await sleep(Math.max(MIN_WATCH_INTERVAL_MS, 2 * (performance.now() - startedAt)))
    }
  } catch (error) {
    const isMistake = error instanceof UsageError || (error as KitError).code === 'ERK_BAD_OPTION'
    const usage = isMistake ? [`Usage: express-redis-kit ${command.usage} [options]. See --help`] : []
    return print(process.stderr, [(error as Error).message, ...usage], isMistake ? 2 : 1)
  }
}

function parseCommandLine(described: typeof COMMON_OPTIONS): { values: Options['values']; positionals: string[] } {
  const options: ParseArgsConfig['options'] = {}
  for (const [name, { value, multiple = false }] of Object.entries(described))
    options[name] = { type: value ? 'string' : 'boolean', multiple, ...(name === 'help' && { short: 'h' }) }
  // A list that was saved on Windows gives each name a CR, and its first a byte order mark. Quotes may belong to a key.
  const args = process.argv.slice(2).map((word) => word.replace(/^\uFEFF|\r$/g, ''))
  return parseArgs({ args, options, allowPositionals: true })
}

function readOptions(command: Command, values: Options['values'], args: string[]): Options {
  const foreign = Object.keys(values).find((name) => !(name in { ...COMMON_OPTIONS, ...command.options }))
  if (foreign) throw new UsageError(`This command has no option --${foreign}`)
  const names = argumentsOf(command)
  const missing = names.slice(args.length).find((name) => !name.startsWith('['))
  if (missing) throw new UsageError(`Give ${missing}`)
  if (args.length > names.length) throw new UsageError('There are too many arguments. Put one with spaces in quotes')

  const given = clean(String(values.redis ?? args[names.indexOf('[URL]')] ?? ''))
  // An empty variable in `--redis "$STAGING"` must not lead to the server in REDIS_URL.
  const url = given || (values.redis === undefined && clean(process.env.REDIS_URL ?? ''))
  if (!url) throw new UsageError("Give Redis's URL with --redis, or set REDIS_URL")
  const server = parseUrl(url, given ? 'The URL' : 'REDIS_URL')
  const timeout = values.timeout === undefined ? undefined : commonOptions.timeout(values.timeout, '--timeout')
  return { server, prefix: commonOptions.prefix(values.prefix, '--prefix'), timeout, values }
}

async function printResult(
  { json, lines, caveats = [], hasFailed }: Result,
  values: Options['values'],
): Promise<number> {
  if (values.json && caveats.length > 0) await print(process.stderr, caveats, 0)
  const text = values.json ? JSON.stringify(json, null, values.watch ? 0 : 2).split('\n') : [...lines, ...caveats]
  return print(process.stdout, text, hasFailed ? 1 : 0)
}

/** Every line passes here, so that no text from Redis or the command line can steer the terminal. */
function print(stream: NodeJS.WriteStream, lines: string[], exitCode: number): Promise<number> {
  return new Promise((resolve) => stream.write(`${lines.map(escapeControls).join('\n')}\n`, () => resolve(exitCode)))
}

function describeCommands(commands: Command[]): string[] {
  const list = alignPairs(commands.map(({ usage, summary }) => [usage, summary]))
  return ['Usage: express-redis-kit COMMAND [options]', '', ...list, ...describeOptions(COMMON_OPTIONS)]
}

function describeCommand({ usage, summary, details, options }: Command): string[] {
  const head = [`Usage: express-redis-kit ${usage} [options]`, '', `${summary}.`, ...(details?.split('\n') ?? [])]
  return [...head, ...describeOptions({ ...COMMON_OPTIONS, ...options })]
}

function describeOptions(options: typeof COMMON_OPTIONS): string[] {
  const list = alignPairs(Object.entries(options).map(([name, { value = '', help }]) => [`--${name} ${value}`, help]))
  return [
    '',
    ...list,
    '',
    'The exit code is 0 if all went well, 1 after a failure, and 2 for a mistake in the command.',
  ]
}

function alignPairs(pairs: [string, string][]): string[] {
  const width = Math.max(...pairs.map(([first]) => first.length))
  return pairs.map(([first, second]) => `  ${first.padEnd(width)}  ${second}`)
}

// A reader such as `head` may leave early.
process.stdout.on('error', () => process.exit())
// The process is ended by force, since a frozen server would keep its connections open.
void main()
  .catch(({ message }: Error) =>
    print(process.stderr, [message.replace(/^(Unknown option) .*/s, '$1.'), '', ...describeCommands(COMMANDS)], 2),
  )
  .then((exitCode) => process.exit(exitCode))
