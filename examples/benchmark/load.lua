-- wrk script. It reads each user's request from standard input, and takes the position to start from as its argument.
-- A # in a request stands for the position, which makes a URL that nobody has asked for.
local requests, position, numbered = {}, 0, false

function init(args)
  position = tonumber(args[1])
  for text in io.read('*a'):gmatch('.-\r\n\r\n') do requests[#requests + 1] = text end
  numbered = requests[1]:find('#') ~= nil
end

function request()
  local text = requests[position % #requests + 1]
  if numbered then text = text:gsub('#', position, 1) end
  position = position + 1
  return text
end

function done(summary, latency)
  local errors = summary.errors
  io.write(string.format('\n{"requests":%d,"microseconds":%d,"p99Ms":%f,"errors":%d}', summary.requests, summary.duration,
    latency:percentile(99) / 1000, errors.connect + errors.read + errors.write + errors.status + errors.timeout))
end
