-- wrk script. Arguments: a file with a line "user cookie" for each user, a seed, and "misses" or "hits".
local requests, users, cookies, position, seed, misses = {}, {}, {}, 0, 0, false

local function format(index, id)
  return wrk.format('GET', '/lessons/' .. id, { ['X-User'] = users[index], Cookie = cookies[index] })
end

function init(args)
  for line in io.lines(args[1]) do
    local index = #users + 1
    local user, cookie = line:match('(%S+) (.*)')
    users[index], cookies[index] = user, cookie ~= '' and cookie or nil
    requests[index] = format(index, user)
  end
  seed, misses = args[2], args[3] == 'misses'
  position = tonumber(seed) * 15013
end

function request()
  position = position + 1
  local index = position % #users + 1
  return misses and format(index, seed .. '-' .. position) or requests[index]
end

function done(summary, latency)
  local errors = summary.errors
  io.write(string.format('\n{"requests":%d,"seconds":%f,"p99Ms":%f,"errors":%d}', summary.requests, summary.duration / 1e6,
    latency:percentile(99) / 1000, errors.connect + errors.read + errors.write + errors.status + errors.timeout))
end
