-- For wrk. `-- post FILE` posts each line of the file as one request; `-- probe` GETs 100 times a second.
-- The last line printed is a JSON summary.

function init(args)
  if args[1] == "post" then
    local events = assert(io.open(args[2]))
    local head = "POST " .. wrk.path .. " HTTP/1.1\r\nHost: " .. wrk.headers["Host"]
      .. "\r\nContent-Type: application/json\r\nContent-Length: "
    request = function()
      local body = assert(events:read("*l"), "the file of events ran out")
      return head .. #body .. "\r\n\r\n" .. body
    end
  else
    local fixed = wrk.format()
    request = function() return fixed end
    if args[1] == "probe" then
      delay = function() return 10 end
    end
  end
end

function done(summary, latency)
  local errors = summary.errors
  io.write(string.format(
    '{"requests": %d, "seconds": %f, "p99": %f, "failures": %d}\n',
    summary.requests, summary.duration / 1e6, latency:percentile(99) / 1e6,
    errors.connect + errors.read + errors.write + errors.status + errors.timeout))
end
