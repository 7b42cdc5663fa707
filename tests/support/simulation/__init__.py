"""Jobs under seeded faults, on a fake network and clock.

What decides is the product's own: Contact, Lease, Roll, Course and Rules. Around them stand small likenesses
of their shells, and of TCP, sshd and the ranks.
"""

from launchlib.controller.agents.contact import Contact
from launchlib.controller.course import Course

from .controller import Controller
from .hosts import Machine
from .schedule import Schedule
from .world import Violation, World

INVARIANTS = ("overlap", "needless death", "false success", "no end")


def simulate(seed, contact=Contact, course=Course, trace=None):
    """The job's verdict. Raises Violation. Other classes may stand in for the product's, to plant a bug."""
    schedule = Schedule.draw(seed)
    world = World(schedule, trace)
    world.machines = {name: Machine(world, name) for name in schedule.hosts}
    controller = Controller(world, contact, course)
    for fault in schedule.faults:
        for victim in [world.machines[name] for name in fault.hosts] or [controller]:
            world.at(fault.start, victim.suffer, fault)
    if not world.run(lambda: controller.verdict and not any(m.ranks for m in world.machines.values())):
        raise Violation("no end", f"the verdict is {controller.verdict}")
    if controller.verdict == "succeeded" and world.completed.get(controller.run) != set(controller.members):
        raise Violation("false success", f"only {world.completed.get(controller.run)} finished")
    if schedule.is_harmless and (controller.verdict, controller.run) != ("succeeded", "0"):
        raise Violation("needless death", f"{controller.verdict} in attempt {controller.run}")
    return controller.verdict


__all__ = ["INVARIANTS", "Schedule", "Violation", "simulate"]
