// Eight paddles learn to catch falling balls, at 60 frames a second. It needs rl-client on the PATH, and its
// arguments are the bridge's flags:
//
//     dotnet run --project examples/dotnet -- --server LINK

using System;
using System.Linq;
using System.Threading;
using RlClient;

using var bridge = Bridge.Start("rl-client", args);
var policy = bridge.Join("Box(-2, 2, (3,))", "Discrete(3)");
var courts = Enumerable.Range(0, 8).Select(seed => new Court(policy, new Random(seed))).ToArray();
int balls = 0, caught = 0;

while (bridge.Error == null)
{
    foreach (var court in courts) court.Observe();
    try { bridge.Step(TimeSpan.FromMilliseconds(5)); }
    catch (BridgeException error) { Console.Error.WriteLine(error.Message); return 1; }

    foreach (var court in courts)
    {
        if (court.Advance() is not bool wasCaught) continue;
        caught += wasCaught ? 1 : 0;
        if (++balls < 100) continue;
        Console.WriteLine($"caught {caught} of 100");
        balls = caught = 0;
    }
    Thread.Sleep(16);
}
return 0;

sealed class Court(Policy policy, Random random)
{
    const float Speed = 0.15f, Reach = 0.2f, Fall = 0.1f;

    Episode episode = policy.NewEpisode();
    float paddle, ball = 2 * random.NextSingle() - 1, height = 1;

    public void Observe() => episode.Observe(new[] { paddle, ball - paddle, height });

    // Plays one frame. If the ball has landed, returns whether it was caught.
    public bool? Advance()
    {
        if (!policy.IsReady) return null;
        // If an action is late, the paddle keeps moving as the last one said.
        int direction = episode.Action == null ? 0 : episode.Action.Int - 1;
        paddle = Math.Clamp(paddle + Speed * direction, -1, 1);
        if ((height -= Fall) > 0) return null;

        bool wasCaught = Math.Abs(ball - paddle) < Reach;
        episode.Reward(wasCaught ? 1 : 0);
        episode.End();
        episode = policy.NewEpisode();
        (paddle, ball, height) = (0, 2 * random.NextSingle() - 1, 1);
        return wasCaught;
    }
}
