-- Posts each line of a file in turn, checks the replies, and prints the figures as JSON.
local requests, turn, threads = {}, 0, {}
good, shed, bad = 0, 0, 0

function setup(thread) table.insert(threads, thread) end

function init(args)
  for body in io.lines(args[1]) do
    table.insert(requests, wrk.format("POST", nil, { ["Content-Type"] = "application/json" }, body))
  end
  pause = tonumber(args[2])
  if pause == 0 then delay = nil end
end

function delay() return pause end

function request()
  turn = turn % #requests + 1
  return requests[turn]
end

function response(status, _, body)
  if status == 200 and body:find("probabilities", 1, true) then good = good + 1
  elseif status == 503 then shed = shed + 1
  else bad = bad + 1 end
end

function done(summary, latency)
  local thread, errors, seconds = threads[1], summary.errors, summary.duration / 1e6
  local failed = thread:get("bad") + errors.connect + errors.read + errors.write + errors.timeout
  print(string.format('{"rate": %f, "shed": %f, "failed": %d, "p50": %f, "p99": %f}',
    thread:get("good") / seconds, thread:get("shed") / seconds, failed,
    latency:percentile(50) / 1000, latency:percentile(99) / 1000))
end
