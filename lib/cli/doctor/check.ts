import { withoutData } from '../../redis/errors'
import type { CommonOptions } from '../../redis/scoped-client'
import type { Client } from '../../redis/topology'
import { withTimeout } from '../../shared/async'

/** `warn` means that the promises hold, with an edge or without an optional feature. Only `fail` sets the exit code. */
export interface Finding {
  status: 'pass' | 'warn' | 'fail' | 'unknown'
  detail: string
  fix?: string
}

export interface Check extends Finding {
  name: string
}

/** The deployment under examination. */
export interface Target {
  client: Client
  /** Whether the address is a proxy that hangs up on commands it lacks, INFO and CONFIG among them. */
  refusesHandshake: boolean
  /** The app's `timeout`. */
  timeout: number
  /** The options for the parts that the checks use: a random prefix, and a timeout that a busy machine can meet. */
  common: Omit<CommonOptions, 'redis'> & { redis: Client; prefix: string; timeout: number }
}

const MAX_CHECK_MS = 15_000

export const pass = (detail: string): Finding => ({ status: 'pass', detail })
export const unknown = (detail: string): Finding => ({ status: 'unknown', detail })
export const warn = (detail: string, fix: string): Finding => ({ status: 'warn', detail, fix })
export const fail = (detail: string, fix: string): Finding => ({ status: 'fail', detail, fix })

/** An error's message on one line, without the arguments that Redis may quote. */
export function describeError(error: unknown): string {
  return withoutData(error as Error)
    .message.replace(/\s+/g, ' ')
    .trim()
    .replace(/\.$/, '')
}

/** Whether a message is Redis's for something that the ACL denies, in a command or inside a script. */
export function isDenied(message: string): boolean {
  return /NOPERM|ACL failure|user executing the script/.test(message)
}

/** Runs a check. One that throws or takes too long has failed. */
export async function runCheck(name: string, check: () => Promise<Finding>): Promise<Check> {
  const finding = check().catch((error) => fail(describeError(error), 'Repair this cause, and any failure above it'))
  const tooSlow = () => fail(`no result within ${MAX_CHECK_MS / 1000} s`, 'Check the load on Redis, and the network')
  return { name, ...(await withTimeout(finding, MAX_CHECK_MS, tooSlow)) }
}
