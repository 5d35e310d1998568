// Plays the scenario that its first argument names, and prints what test_csharp.py checks.

using System;
using System.Collections.Generic;
using System.Globalization;
using RlClient;

// Many players' systems write 0,5 for a half.
var culture = (CultureInfo)CultureInfo.InvariantCulture.Clone();
culture.NumberFormat.NumberDecimalSeparator = ",";
CultureInfo.CurrentCulture = culture;
TimeSpan briefly = TimeSpan.FromMilliseconds(5), patiently = TimeSpan.FromMinutes(2);
float[] seen = { 0.5f, 1e-7f, -3, 4 };

using var bridge = args[0] == "start" ? Bridge.Start(args[1], args[2..]) : Bridge.Connect(int.Parse(args[1]));
if (args[0] == "late") Late();
else if (args[0] == "everything") Everything();
else if (args[0] == "masks") Masks();
else Start();

void Step(TimeSpan timeout)
{
    try { Console.WriteLine(bridge.Step(timeout)); }
    catch (BridgeException error) { Console.WriteLine(error.Message); }
}

void Start()
{
    var episode = bridge.Join().NewEpisode();
    episode.Observe(seen, new[] { false, false, true });
    Step(patiently);
    Console.WriteLine(episode.Action);
    Step(patiently);
}

// The test holds the bridge's answer back until it has read the line "waiting".
void Late()
{
    var policy = bridge.Join();
    Episode slow = policy.NewEpisode(), person = policy.NewEpisode();
    slow.Observe(1);
    while (!policy.IsReady) bridge.Step(briefly);
    for (int frame = 2; frame < 5; frame++)
    {
        slow.Reward(0.5);
        slow.Observe(frame);
        person.Record(frame, 0);
        Step(briefly);
    }
    person.End();
    Console.WriteLine("waiting");
    Step(patiently);
    Console.WriteLine($"{slow.HasNewAction} {slow.Action}");
    Step(patiently);
    Console.WriteLine(slow.HasNewAction);
}

void Masks()
{
    var episode = bridge.Join().NewEpisode();
    Step(System.Threading.Timeout.InfiniteTimeSpan);
    do episode.Observe(seen, new byte[] { 1, 0, 0 });
    while (bridge.Step(TimeSpan.Zero));
    episode.Observe(seen, new byte[] { 0, 0, 1 });
    Step(patiently);
    Console.WriteLine(episode.Action);
}

void Everything()
{
    var policy = bridge.Join("Box(-10, 10, (4,))", "Discrete(3)");
    var boss = bridge.Join("Dict(eye=Box(0, 255, (2, 2), uint8))", "Dict(move=Box(2, 3, (2, 2)))", "b\"oss é");
    Episode me = policy.NewEpisode(), rival = me.Opponent(), ogre = boss.NewEpisode(explore: false);
    me.Observe(seen, new[] { 0, 1, 0 });
    rival.Observe(seen);
    ogre.Observe(new Dictionary<string, object> { ["eye"] = new byte[] { 1, 2, 3, 4 } });
    Step(patiently);
    Console.WriteLine($"{me.Action.Int} {me.Parameters["level"].Text == "é\n\"cave\""} {ogre.Action["move"].Floats.Length}");

    me.Reward(0.25);
    me.Observe(new[] { float.NaN, 0, 0, 0 });
    ogre.Reward(2);
    ogre.End(metrics: new Dictionary<string, double> { ["hits"] = 1.5 });
    rival.Observe(seen);
    bridge.RequestStatus();
    Step(patiently);
    Console.WriteLine($"{rival.HasNewAction} {bridge.Status["default"]["connected"].Bool}");
    me.Reward(1);
    me.End(seen, truncated: true, result: "win");
    rival.Abandon();
    bridge.Dispose();
    Console.ReadLine();  // The last line goes from another thread, which would end with the process.
}
