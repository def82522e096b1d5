import { spawn } from 'node:child_process'
import { once } from 'node:events'
import { existsSync, mkdtempSync } from 'node:fs'
import { tmpdir } from 'node:os'
import { delimiter, join, resolve } from 'node:path'
import { KitError } from '../shared/errors'

/**
 * Arguments: the server program and its folder. The shell kills the server when its own input closes, and the operating
 * system closes that input however the test process ends. So not even SIGKILL leaves a server behind.
 * The locale is set because Redis will not start if the environment names one that is not installed.
 */
const SUPERVISOR = `
  trap '' INT TERM HUP
  LC_ALL=C "$1" --port 0 --unixsocket "$2/socket" --dir "$2" --save '' </dev/null 2>&1 &
  exec >&-
  read -r _
  kill -9 $!
  wait
  command -p rm -rf "$2"`

/** Starts a throwaway server. It listens on a Unix socket, so that parallel test files never compete for a port. */
export async function startServer(): Promise<{ path: string; stop(): Promise<void> }> {
  const program = findServer()
  const folder = mkdtempSync(join(tmpdir(), 'erk-'))
  const shell = spawn('/bin/sh', ['-c', SUPERVISOR, 'sh', program, folder], { stdio: ['pipe', 'pipe', 'ignore'] })
  const exited = once(shell, 'close')
  const stop = async () => {
    shell.stdin.end()
    await exited
  }

  let output = ''
  const isReady = await new Promise<boolean>((settle) => {
    shell.stdout.on('end', () => settle(false))
    shell.stdout.on('data', (chunk) => {
      output += chunk
      if (/ready to accept/i.test(output)) settle(true)
    })
  })
  if (isReady) return { path: join(folder, 'socket'), stop }
  await stop()
  throw new KitError('ERK_NO_TEST_REDIS', `${program} did not start:\n${output}`)
}

function findServer(): string {
  const program = (process.env.PATH ?? '')
    .split(delimiter)
    .flatMap((folder) => [resolve(folder, 'redis-server'), resolve(folder, 'valkey-server')])
    .find((file) => existsSync(file))
  if (program) return program
  const message =
    'Found neither redis-server nor valkey-server on the PATH. Install one (apt install redis-server, or brew install ' +
    'redis), or name a running Redis with TEST_REDIS_URL or startTestRedis({ url }), such as one from ' +
    'docker run -p 6379:6379 redis'
  throw new KitError('ERK_NO_TEST_REDIS', message)
}
