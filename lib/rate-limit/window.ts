import { getOrAdd } from '../shared/maps'
import { badOption, duration, integer, oneOf, period, text } from '../shared/validate'

export type CalendarUnit = 'calendar-day' | 'calendar-week' | 'calendar-month'

/** A window as it is set: milliseconds, or a unit of the calendar. */
export type WindowSetting = number | CalendarUnit

/** The period that a limit applies to. */
export interface Window {
  readonly setting: WindowSetting
  /** Names the window in Redis, so that a count made under one window is never read under another. */
  readonly id: string
  readonly ms: number
  /** When the present day, week or month ends. It is 0 for a window that has only a length. */
  readonly endsAt: number
  /** Becomes the period that holds `time`. */
  moveTo?(time: number): void
}

export const DAY_MS = 86_400_000
/** No month is as long as this, whatever the clocks do. */
const MAX_PERIOD_MS = 33 * DAY_MS

const parseCalendarUnit = oneOf('calendar-day', 'calendar-week', 'calendar-month')
export const parseResetDay = integer(1, 31)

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
    getDateFormat(timeZone)
  } catch {
    throw badOption(name, `a time zone such as 'Europe/Paris'`, value)
  }
  return timeZone
}

const calendars = new Map<string, CalendarWindow>()

export function getWindow(setting: WindowSetting, timeZone: string, resetDay: number): Window {
  if (typeof setting === 'number') return { setting, id: `${setting}`, ms: setting, endsAt: 0 }
  // A new billing day does not start a new count by itself, so the day is not part of the id.
  const id = `${setting}@${timeZone.toLowerCase()}`
  return getOrAdd(calendars, `${id} ${resetDay}`, () => new CalendarWindow(setting, id, timeZone, resetDay))
}

const dateFormats = new Map<string, Intl.DateTimeFormat>()

/** It writes a date as month/day/year. */
function getDateFormat(timeZone: string): Intl.DateTimeFormat {
  return getOrAdd(dateFormats, timeZone.toLowerCase(), () => new Intl.DateTimeFormat('en-US', { timeZone }))
}

/**
 * The present day, week or month in a time zone. Lua knows no time zones, so the process works out the period. It starts
 * from its own clock, and moves on when Redis answers that the period does not hold Redis's time.
 */
class CalendarWindow implements Window {
  ms = 0
  endsAt = 0

  constructor(
    readonly setting: CalendarUnit,
    readonly id: string,
    readonly timeZone: string,
    readonly resetDay: number,
  ) {
    this.moveTo(Date.now())
  }

  moveTo(time: number): void {
    if (time < this.endsAt && time >= this.endsAt - this.ms) return
    this.endsAt = this.#findEdge(time, time + MAX_PERIOD_MS) + 1
    this.ms = this.endsAt - this.#findEdge(time, time - MAX_PERIOD_MS)
  }

  /** Finds the last millisecond on the way to `outside` that is in the same period as `inside`, by bisection. */
  #findEdge(inside: number, outside: number): number {
    const period = this.#numberOfPeriod(inside)
    while (Math.abs(outside - inside) > 1) {
      const middle = Math.floor((inside + outside) / 2)
      if (this.#numberOfPeriod(middle) === period) inside = middle
      else outside = middle
    }
    return inside
  }

  #numberOfPeriod(time: number): number {
    const [month = 0, day = 0, year = 0] = getDateFormat(this.timeZone).format(time).split('/').map(Number)
    if (this.setting === 'calendar-month') {
      const lastDay = new Date(Date.UTC(year, month, 0)).getUTCDate()
      return 12 * year + month - (day < Math.min(this.resetDay, lastDay) ? 1 : 0)
    }
    const days = Date.UTC(year, month - 1, day) / DAY_MS
    // Day 0 was a Thursday, three days after a Monday.
    return this.setting === 'calendar-week' ? Math.floor((days + 3) / 7) : days
  }
}
