-- wrk script. Arguments: a file with a line "user cookie" for each user, a seed, and how many URLs, or "new".
local requests, users, cookies, position, seed, urls = {}, {}, {}, 0, 0, nil

local function format(index, id)
  return wrk.format('GET', '/lessons/' .. id, { ['X-User'] = users[index], Cookie = cookies[index] })
end

function init(args)
  seed, urls = args[2], tonumber(args[3])
  for line in io.lines(args[1]) do
    local index = #users + 1
    local user, cookie = line:match('(%S+) (.*)')
    users[index], cookies[index] = user, cookie ~= '' and cookie or nil
    requests[index] = urls and format(index, user % urls)
  end
  position = tonumber(seed) * 15013
end

function request()
  position = position + 1
  local index = position % #users + 1
  return requests[index] or format(index, seed .. '-' .. position)
end

function done(summary, latency)
  local errors = summary.errors
  io.write(string.format('\n{"requests":%d,"seconds":%f,"p99Ms":%f,"errors":%d}', summary.requests, summary.duration / 1e6,
    latency:percentile(99) / 1000, errors.connect + errors.read + errors.write + errors.status + errors.timeout))
end
