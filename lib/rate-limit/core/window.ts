import { badOption, duration, oneOf, period, text } from '../../shared/validate'

export type CalendarUnit = 'calendar-day' | 'calendar-month'

/** A window as it is set: milliseconds, or a unit of the calendar. */
export type WindowSetting = number | CalendarUnit

/** The period that a limit applies to. */
export interface Window {
  /** Names the window in Redis keys, so that a count made under one window is never read under another. */
  readonly id: string
  readonly ms: number
  /** When the present day or month ends. It is 0 for a window that has only a length. */
  readonly endsAt: number
}

/** No day or month is as long as this, whatever the clocks do. */
const MAX_PERIOD_MS = 33 * 86_400_000

const parseCalendarUnit = oneOf('calendar-day', 'calendar-month')

export function parseWindow(value: unknown, name: string): WindowSetting {
  return /calendar/i.test(String(value)) ? parseCalendarUnit(value, name) : period(value, name)
}

/** `windowMs` has its unit in its name, so a small number is not ambiguous. */
export function parseWindowMs(value: unknown, name: string): WindowSetting {
  return /calendar/i.test(String(value)) ? parseCalendarUnit(value, name) : duration(value, name)
}

export function parseTimeZone(value: unknown, name: string): string {
  const timeZone = text(value, name)
  try {
    new Intl.DateTimeFormat('en-US', { timeZone })
  } catch {
    throw badOption(name, `a time zone such as 'Europe/Paris'`, value)
  }
  return timeZone
}

/**
 * The present day or month in a time zone. Lua knows no time zones, so the process works out the period. It starts from
 * its own clock, and moves on when Redis answers that the period does not hold Redis's time.
 */
export class CalendarWindow implements Window {
  readonly id: string
  ms = 0
  endsAt = 0
  readonly #format: Intl.DateTimeFormat

  constructor(unit: CalendarUnit, timeZone: string) {
    this.id = `${unit}@${timeZone.toLowerCase()}`
    const day = unit === 'calendar-day' ? 'numeric' : undefined
    this.#format = new Intl.DateTimeFormat('en-US', { timeZone, year: 'numeric', month: 'numeric', day })
    this.moveTo(Date.now())
  }

  /** Becomes the period that holds `time`. */
  moveTo(time: number): void {
    if (time < this.endsAt && time >= this.endsAt - this.ms) return
    this.endsAt = this.#findEdge(time, time + MAX_PERIOD_MS) + 1
    this.ms = this.endsAt - this.#findEdge(time, time - MAX_PERIOD_MS)
  }

  /** Finds the last millisecond on the way to `outside` that has the same date as `inside`, by bisection. */
  #findEdge(inside: number, outside: number): number {
    const date = this.#format.format(inside)
    while (Math.abs(outside - inside) > 1) {
      const middle = Math.floor((inside + outside) / 2)
      if (this.#format.format(middle) === date) inside = middle
      else outside = middle
    }
    return inside
  }
}
