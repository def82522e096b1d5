// The limiter's scripts. All but `labelsScript` take the same call:
// KEYS: the clients' keys.
// ARGV: one value that the script names; the ids of all the limiter's limits; then each quota, as `appendQuota` adds it.
import type { Argument } from '../redis/batch'
import { defineScript } from '../redis/script'
import { algorithms } from './algorithms'
import { arithmeticLua } from './algorithms/algorithm'
import { isLimited, type Quota } from './quota'
import { sectionsLua, valuesLua } from './sections'

/** How a call ended. With `wrongPeriod` and `noCount`, it has changed nothing. */
export const STATUS = { ok: 0, corrupt: 1, wrongPeriod: 2, noCount: 3 }

/**
 * A reply is doubles, which Redis builds faster than an array: its time, then four for each quota. Zeros at the end may
 * be left out. A last single byte is the status.
 */
export const REPLY = { time: 0, quotas: 8 }
export const QUOTA_REPLY = { used: 0, refillMs: 8, retryAfterMs: 16, blockedMs: 24, size: 32 }

/** Which of a policy's options are functions of the request. */
const VARIES = { nothing: 0, terms: 1, window: 2 }
const UNLIMITED = Number.MAX_SAFE_INTEGER

/** With `mustExist`, a check ends with `noCount` if the client has no count under this quota, and may have an old one. */
export function appendQuota(args: Argument[], quota: Quota, keyNumber: number, mustExist: boolean): void {
  const { policy, plan, label, cost } = quota
  const varies = policy.fixedPlan ? VARIES.nothing : policy.window ? VARIES.terms : VARIES.window
  if (isLimited(quota)) args.push(keyNumber, label, cost, plan.limit, plan.capacity)
  else args.push(keyNumber, label, 0, UNLIMITED, UNLIMITED)
  args.push(plan.window.ms, plan.window.endsAt, policy.blockFor, varies, mustExist ? 1 : 0)
}

const movingEnds = Object.values(algorithms)
  .flatMap(({ code, isEndMoving }) => (isEndMoving ? `code == '${code}'` : []))
  .join(' or ')

/** The Lua that starts each script. */
const startLua = `
  local now, find, sub, pack, unpackAt = now(), string.find, string.sub, struct.pack, struct.unpack
  ${arithmeticLua}
  ${valuesLua}

  -- Returns an algorithm's functions.
  local function createCounter(code, limit, window, endsAt)
    ${Object.values(algorithms)
      .map(({ code, lua }) => `if code == '${code}' then ${lua}\n    end`)
      .join('\n    ')}
  end

  -- Calls with equal arguments share their ARGV, so the quotas are parsed once for all of them.
  local function parseQuotas(ARGV)
    local quotas = {}
    for at = 3, #ARGV, 10 do
      local label, window, endsAt, varies = ARGV[at + 1], ARGV[at + 5] + 0, ARGV[at + 6] + 0, ARGV[at + 8] + 0
      local id, counter, code = string.match(label, '^\\n([^\\t]*)\\t((%a+)[^\\t]*)')
      local read, timeUntil, consume, refund, encode = createCounter(code, ARGV[at + 3] + 0, window, endsAt > 0 and endsAt)
      quotas[#quotas + 1] = {
        keyNumber = ARGV[at] + 0, label = label, id = id, counter = counter, siblings = ARGV[2],
        cost = ARGV[at + 2] + 0, capacity = ARGV[at + 4] + 0, blockFor = ARGV[at + 7] + 0, mustExist = ARGV[at + 9] == '1',
        -- A count whose end moves is given time to spare, so that most writes leave the expiry as it is.
        spareMs = (${movingEnds}) and math.floor(window / 2) or 0,
        hasAnyWindow = varies == ${VARIES.window},
        -- Terms that came from a request outlast the count, for whoever inspects the client.
        keepMs = varies == ${VARIES.nothing} and 0 or window + 60000,
        read = read, timeUntil = timeUntil, consume = consume, refund = refund, encode = encode,
      }
      if endsAt > 0 and (now >= endsAt or now < endsAt - window) then quotas.isWrongPeriod = true end
    end
    ARGV.quotas = quotas
    return quotas
  end`

/** The Lua that finds, reads and writes a quota's sections. */
const quotaLua = `${sectionsLua}

  -- A section is also a quota's if its limit is gone from the limiter, unless it is a count and both limits have names.
  -- So a block outlasts any change, and a count stays when a limit gains a name or loses it, or has none and is changed.
  local function belongsTo(quota, section)
    if section.id == quota.id then return true end
    if section.counter ~= 'block' and sub(section.id, 1, 1) == '/' and sub(quota.id, 1, 1) == '/' then return false end
    return not find(quota.siblings, '\\t' .. section.id .. '\\t', 1, true)
  end

  -- The label of a quota's count, if it has other terms or another id. No two quotas get the same count.
  local function findOtherLabel(quotas, index, key)
    local quota, found = quotas[index], nil
    for _, section in ipairs(listSections(get(key))) do
      if section.counter == quota.counter and belongsTo(quota, section) then
        if section.id == quota.id then return section.label end
        local isFree = true
        for earlier = 1, index - 1 do
          if quotas[earlier].key == key and quotas[earlier].storedLabel == section.label then isFree = false end
        end
        if isFree and not found then found = section.label end
      end
    end
    return found
  end

  local function timeBlocked(quota, key)
    local blockedMs = 0
    for _, section in ipairs(listSections(get(key))) do
      if section.counter == 'block' and belongsTo(quota, section) then
        blockedMs = math.max(blockedMs, section.expiresAt - now)
      end
    end
    return blockedMs
  end

  -- Loads a quota's count and block from its key.
  local function load(quotas, index, key)
    local quota, value = quotas[index], values[key] or get(key)
    local label = quota.label
    local start, labelEnd = find(value, label, 1, true)
    if not start then
      label = value ~= '' and findOtherLabel(quotas, index, key)
      if label then start, labelEnd = find(value, label, 1, true) end
    end

    local used, expiresAt, stateAt, size
    if start then
      expiresAt, stateAt, size = readHeader(value, labelEnd)
      if expiresAt and size > 0 then used = quota.read(value, stateAt, size) end
      if not used and size ~= 0 then isCorrupt = true end
    end
    local isLast = expiresAt and stateAt + size > #value
    quota.key, quota.value, quota.storedLabel, quota.expiresAt = key, value, label, expiresAt
    quota.stateAt, quota.size, quota.isLast, quota.isAlone = used and stateAt, size, isLast, start == 1 and isLast
    -- Of several windows, the one that the client used last is stored last.
    quota.isCurrent = label == quota.label and expiresAt and (isLast or not quota.hasAnyWindow)
    quota.used = used or quota.read()
    quota.blockedMs = not quota.isAlone and find(value, '\\tblock\\t', 1, true) and timeBlocked(quota, key) or 0
    return quota
  end

  -- Writes the key anew, with this state as the quota's count.
  local function rewrite(quota, expiresAt, state)
    local key = quota.key
    local value = get(key)
    if value == '' or (quota.isAlone and value == quota.value) then
      return put(key, formatSection(quota.label, expiresAt, state, true), expiresAt)
    end
    local sections = listSections(value)
    for _, section in ipairs(sections) do section.isRemoved = section.label == quota.storedLabel end
    sections[#sections + 1] = { label = quota.label, id = quota.id, expiresAt = expiresAt, state = state }
    putSections(key, sections)
  end

  local function save(quota)
    local endsAt, state = quota.encode(true)
    rewrite(quota, endsAt + quota.keepMs + quota.spareMs, state)
  end

  -- Overwrites a count if it fits and its expiry can stay, which costs Redis much less. Returns whether it did.
  local function saveInPlace(quota)
    if not (quota.isCurrent and quota.stateAt) then return false end
    local endsAt, bytes, offset = quota.encode(false)
    local growth = offset + #bytes - quota.size
    if endsAt + quota.keepMs > quota.expiresAt or growth < 0 or (growth > 0 and not quota.isLast) then return false end
    redis.call('SETRANGE', quota.key, toText(quota.stateAt - 1 + offset), bytes)
    values[quota.key] = nil
    return true
  end

  -- Blocks a quota's client for at least this long.
  local function block(quota, key, blockedMs)
    local sections, expiresAt = listSections(get(key)), now + blockedMs
    for _, section in ipairs(sections) do
      section.isRemoved = section.id == quota.id and section.counter == 'block'
      if section.isRemoved then expiresAt = math.max(expiresAt, section.expiresAt) end
    end
    local label = '\\n' .. quota.id .. '\\tblock\\t' .. string.match(quota.label, '\\t[^\\t]*$')
    table.insert(sections, 1, { label = label, id = quota.id, counter = 'block', expiresAt = expiresAt, state = '' })
    putSections(key, sections)
  end

  -- Keys after those of the quotas are all the places where an earlier version may have stored their counts.
  local function mayHaveOldKeys(quotas, KEYS)
    local last = 0
    for _, quota in ipairs(quotas) do last = math.max(last, quota.keyNumber) end
    return last == #KEYS or redis.call('EXISTS', unpack(KEYS, last + 1)) > 0
  end

  local function timeUntilRefill(quota)
    local used, capacity = quota.used, quota.capacity
    return used > 0 and quota.timeUntil((capacity > 0 and capacity < used and capacity or used) - 1) or 0
  end`

export const setup = startLua + quotaLua

/** Checks any quotas, in any mode. */
const checkAnyLua = `
  isCorrupt = false
  local charges = mode == 'consume'
  for index = 1, #quotas do
    local quota = load(quotas, index, KEYS[quotas[index].keyNumber])
    if quota.mustExist and not quota.storedLabel and mayHaveOldKeys(quotas, KEYS) then
      return pack('<dB', now, ${STATUS.noCount})
    end
    local room, waitMs = quota.capacity - quota.cost, 0
    if room < 0 then waitMs = math.huge elseif quota.used > room then waitMs = math.max(1, quota.timeUntil(room)) end
    quota.waitMs, charges = waitMs, charges and waitMs == 0 and quota.blockedMs == 0
  end

  -- A full Redis refuses a script's first write or none, so after a refusal no quota has been charged. Writes in place
  -- come first, because the others move the sections.
  for index = 1, #quotas do
    local quota = quotas[index]
    quota.isCharged = charges and quota.cost > 0
    if quota.isCharged then
      quota.consume(quota.cost)
      quota.used, quota.isSaved = quota.used + quota.cost, saveInPlace(quota)
    end
  end

  local reply = pack('<d', now)
  for index = 1, #quotas do
    local quota = quotas[index]
    local waitMs, blockedMs = quota.waitMs, quota.blockedMs
    if quota.isCharged then
      if not quota.isSaved then save(quota) end
    elseif mode ~= 'peek' then
      -- The verdict stands even if Redis refuses to store the client's terms or its block.
      if quota.keepMs > 0 and not (quota.isCurrent and quota.expiresAt > now) then
        local state = quota.stateAt and sub(quota.value, quota.stateAt, quota.stateAt + quota.size - 1) or ''
        pcall(rewrite, quota, math.max(quota.expiresAt or 0, now + quota.keepMs), state)
      end
      local startsBlock = quota.blockFor > 0 and blockedMs == 0 and waitMs > 0 and waitMs < math.huge
      if startsBlock and pcall(block, quota, quota.key, quota.blockFor) then blockedMs = quota.blockFor end
    end
    reply = reply .. pack('<dddd', quota.used, timeUntilRefill(quota), math.max(waitMs, blockedMs), blockedMs)
  end
  return isCorrupt and reply .. string.char(${STATUS.corrupt}) or reply`

/** Defining its functions costs as much as several checks, so that is put off until a call of the batch needs them. */
const checkSetup = `${startLua}
  local checkAny
  local function defineCheckAny()
    ${quotaLua}
    return function(KEYS, mode, quotas) ${checkAnyLua} end
  end`

/**
 * Checks the quotas. Its first argument is the mode: 'peek' writes nothing; 'consume' charges all the quotas, or none if
 * any has no room; 'probe' does all that 'consume' does but charge. Returns `REPLY`.
 */
const checkLua = `
  local mode, quotas = ARGV[1], ARGV.quotas or parseQuotas(ARGV)
  if quotas.isWrongPeriod then return pack('<dB', now, ${STATUS.wrongPeriod}) end

  -- Nearly every call charges one count that is alone in its key and has room, which needs no search and no bookkeeping.
  local quota, key = quotas[1], KEYS[1]
  local value, label, cost = values[key], quota.label, quota.cost
  local isOneCharge = mode == 'consume' and cost > 0 and not quotas[2]
  if isOneCharge and value and #value > #label + 10 and find(value, label, 1, true) == 1 then
    local expiresAt, size, stateAt = unpackAt('<dH', value, #label + 1)
    local used = size == TO_THE_END and quota.read(value, stateAt, #value + 1 - stateAt)
    if used and used + cost <= quota.capacity then
      quota.consume(cost)
      local endsAt, bytes, offset = quota.encode(false)
      local at = stateAt - 1 + offset
      if endsAt + quota.keepMs <= expiresAt and at + #bytes >= #value then
        redis.call('SETRANGE', key, toText(at), bytes)
        values[key] = nil
      else
        if offset > 0 then endsAt, bytes = quota.encode(true) end
        expiresAt = endsAt + quota.keepMs + quota.spareMs
        put(key, formatSection(label, expiresAt, bytes, true), expiresAt)
      end
      return pack('<ddd', now, used + cost, quota.timeUntil(used + cost - 1))
    end
  end

  checkAny = checkAny or defineCheckAny()
  return checkAny(KEYS, mode, quotas)`

export const checkScript = defineScript<Buffer>(checkLua, { setup: checkSetup, binary: true })
export const peekScript = defineScript<Buffer>(checkLua, { setup: checkSetup, binary: true, idempotent: true })

/**
 * Charges one quota whether or not it has room. With a negative cost, takes back that much of a charge that still counts.
 * Its first argument is the time of that charge. Returns `REPLY`.
 */
export const adjustScript = defineScript<Buffer>(
  `
  local chargedAt, quotas = ARGV[1] + 0, ARGV.quotas or parseQuotas(ARGV)
  if quotas.isWrongPeriod then return pack('<dB', now, ${STATUS.wrongPeriod}) end
  isCorrupt = false

  local quota = load(quotas, 1, KEYS[1])
  if quota.cost > 0 or quota.used > 0 then
    if quota.cost > 0 then quota.consume(quota.cost) else quota.refund(-quota.cost, chargedAt) end
    if not saveInPlace(quota) then save(quota) end
    load(quotas, 1, KEYS[1])
  end
  local status = isCorrupt and ${STATUS.corrupt} or ${STATUS.ok}
  return pack('<dddddB', now, quota.used, timeUntilRefill(quota), 0, quota.blockedMs, status)`,
  { setup, binary: true },
)

/** Blocks one key under the quotas. Its first argument is for how long. Returns nothing. */
export const blockScript = defineScript(
  `
  writeEvenIfFull(KEYS[1])
  for _, quota in ipairs(ARGV.quotas or parseQuotas(ARGV)) do block(quota, KEYS[1], ARGV[1] + 0) end`,
  { setup, idempotent: true },
)

/** Ends one key's counts and blocks under the quotas, and keeps its terms. Its first argument is empty. Returns nothing. */
export const resetScript = defineScript(
  `
  local key = KEYS[1]
  if get(key) == '' then return end
  local sections = listSections(get(key))
  for _, quota in ipairs(ARGV.quotas or parseQuotas(ARGV)) do
    for _, section in ipairs(sections) do
      local isBlock = section.counter == 'block'
      local isCount = section.counter == quota.counter or (quota.hasAnyWindow and section.id == quota.id)
      if (isBlock or isCount) and belongsTo(quota, section) then
        section.state, section.isRemoved = '', isBlock or quota.keepMs == 0
      end
    end
  end
  writeEvenIfFull(key)
  putSections(key, sections)`,
  { setup },
)

/** KEYS: a client's key. ARGV: none. Returns the labels of its sections, oldest write first. */
export const labelsScript = defineScript<string[]>(
  `
  local labels = {}
  for index, section in ipairs(listSections(get(KEYS[1]))) do labels[index] = section.label end
  return labels`,
  { setup, idempotent: true },
)
