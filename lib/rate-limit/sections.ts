// All that a limiter knows of one client is one string in Redis, so that a check reads it with the batch's one MGET, and
// a count is never evicted apart from its block or its plan. The string is a row of sections:
//
//   \n <limit's id> \t <counter> \t <terms> \t <client> \n <when it expires: double> <size of the state: uint16> <state>
//
// The last section gives no size, so that its state can grow in place.
// The part between the line breaks is the label. No field can hold a tab or a line break, so a search finds a label.
// The counter is an algorithm and a window, or `block` for a section whose expiry is the end of a block.

/** A window that is a function can have any number of values. A client keeps a count for this many. */
const MAX_WINDOWS = 32
/** A key's name holds only the hash of long or unusual text, so the label holds this much of the text itself. */
const MAX_CLIENT_LENGTH = 256

export interface Label {
  id: string
  counter: string
  /** `<limit> <capacity> <resetDay>` if they came from functions of the client's last request. */
  terms: string
  client: string
}

export function escapeField(text: string): string {
  return JSON.stringify(text).slice(1, -1)
}

export function formatLabel(id: string, counter: string, terms: string): string {
  return `\n${id}\t${counter}\t${terms}\t\n`
}

export function addClient(label: string, client: string): string {
  const shown = client.length > MAX_CLIENT_LENGTH ? `${client.slice(0, MAX_CLIENT_LENGTH)}…` : client
  return `${label.slice(0, -1)}${escapeField(shown)}\n`
}

export function parseLabel(label: string): Label {
  const [id = '', counter = '', terms = '', client = ''] = label.slice(1, -1).split('\t')
  return { id, counter, terms, client: JSON.parse(`"${client}"`) }
}

/** The Lua that a write to a key with one section needs. It uses `MAX_TIME`. */
export const valuesLua = `
  -- Values by key: false if there is none, and nil once a write in place has outdated it.
  local values = readKeys()
  -- Whether the present call has met something that it could not read.
  local isCorrupt

  local TO_THE_END = 65535

  -- Most calls of a batch need the same few numbers as text.
  local texts = {}
  local function toText(number)
    local text = texts[number] or int(number)
    texts[number] = text
    return text
  end

  local function put(key, value, expiresAt)
    local ttl = expiresAt - now
    ttl = toText(ttl < 1 and 1 or ttl < MAX_TIME and ttl or MAX_TIME)
    -- MGET shows a key of another type as missing. NX tells the two apart.
    if values[key] or not redis.call('SET', key, value, 'PX', ttl, 'NX') then
      isCorrupt = isCorrupt or not values[key]
      redis.call('SET', key, value, 'PX', ttl)
    end
    values[key] = value
  end

  local function formatSection(label, expiresAt, state, isLast)
    return label .. pack('<dH', expiresAt, isLast and TO_THE_END or #state) .. state
  end`

/** The Lua that reads and writes any row of sections. It follows `valuesLua`. */
export const sectionsLua = `
  local function get(key)
    if values[key] == nil then values[key] = redis.call('MGET', key)[1] end
    return values[key] or ''
  end

  -- Returns a section's expiry and the position and size of its state, or nothing if the value ends too soon.
  local function readHeader(value, labelEnd)
    if labelEnd + 10 > #value then return end
    local expiresAt, size, stateAt = unpackAt('<dH', value, labelEnd + 1)
    if size == TO_THE_END then size = #value + 1 - stateAt end
    if stateAt + size <= #value + 1 then return expiresAt, stateAt, size end
  end

  -- The sections that have not expired, oldest write first.
  local function listSections(value)
    local sections, at = {}, 1
    while at <= #value do
      local _, labelEnd, label, id, counter = find(value, '^(\\n([^\\t]*)\\t([^\\t]*)\\t[^\\n]*\\n)', at)
      local expiresAt, stateAt, size = readHeader(value, labelEnd or #value)
      if not expiresAt then
        isCorrupt = true
        break
      end
      at = stateAt + size
      if expiresAt > now then
        local state = sub(value, stateAt, at - 1)
        sections[#sections + 1] = { label = label, id = id, counter = counter, expiresAt = expiresAt, state = state }
      end
    end
    return sections
  end

  -- Stores those of the sections that are not marked as removed.
  local function putSections(key, sections)
    local value, expiresAt, windows = '', 0, {}
    for index = #sections, 1, -1 do
      local section = sections[index]
      if not section.isRemoved then
        windows[section.id] = (windows[section.id] or 0) + 1
        if windows[section.id] <= ${MAX_WINDOWS} or section.counter == 'block' then
          value = formatSection(section.label, section.expiresAt, section.state, value == '') .. value
          expiresAt = math.max(expiresAt, section.expiresAt)
        end
      end
    end
    if value ~= '' then return put(key, value, expiresAt) end
    if values[key] then redis.call('UNLINK', key) end
    values[key] = false
  end

  -- A full Redis refuses a script's first write or none, and it accepts this one. It is for writes that free memory,
  -- move it, or stop a client.
  local function writeEvenIfFull(key)
    redis.call('PEXPIRE', key, toText(math.max(1, redis.call('PTTL', key))))
  end`
