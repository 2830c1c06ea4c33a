#include "network.h"

#include <arpa/inet.h>
#include <fcntl.h>
#include <linux/rtnetlink.h>
#include <net/if.h>
#include <net/if_arp.h>
#include <net/route.h>
#include <netinet/tcp.h>
#include <sched.h>
#include <string.h>
#include <sys/ioctl.h>

#include "kernel.h"
#include "protocol.h"

#define WORKLOAD_ADDRESS "10.254.1.2"
#define CONTROL_HOST "10.254.0.1"
#define CONTROL_ADDRESS "10.254.0.2"
#define CONTROL_HOST_MAC "\x06\x00\x0a\xfe\x00\x01"
#define LINK_MASK "255.255.255.252"

static const char *const control_settings[][2] = {
    {"/proc/sys/net/ipv6/conf/default/disable_ipv6", "1"},
    /* After a restore, a remembered connection could shadow a new one from the same port. */
    {"/proc/sys/net/ipv4/tcp_max_tw_buckets", "0"},
    /* Packets are lost only while the guest moves to a fresh VMM. */
    {"/proc/sys/net/ipv4/tcp_rto_min_us", "30000"},
    {"/proc/sys/net/ipv4/tcp_slow_start_after_idle", "0"},
};

static void set_address(struct sockaddr *target, const char *address, int port) {
    struct sockaddr_in value = {AF_INET, htons(port), {inet_addr(address)}, {0}};
    memcpy(target, &value, sizeof value);
}

static void control(unsigned long operation, void *argument, const char *action) {
    scoped_fd int fd = must(socket(AF_INET, SOCK_DGRAM | SOCK_CLOEXEC, 0), action);
    must(ioctl(fd, operation, argument), action);
}

static void bring_up(const char *name, const char *address) {
    struct ifreq request = {0};
    strcpy(request.ifr_name, name);
    if (address) {
        set_address(&request.ifr_addr, address, 0);
        control(SIOCSIFADDR, &request, "set an address");
        set_address(&request.ifr_netmask, LINK_MASK, 0);
        control(SIOCSIFNETMASK, &request, "set a netmask");
    }
    control(SIOCGIFFLAGS, &request, "find a network card");
    request.ifr_flags |= IFF_UP;
    control(SIOCSIFFLAGS, &request, "bring up a network card");
}

void configure_workload_network(void) {
    /* The link has no IPv6, and soliciting routers would keep waking an idle guest. */
    write_setting(AT_FDCWD, "/proc/sys/net/ipv6/conf/eth0/disable_ipv6", "1");
    bring_up("lo", NULL);
    bring_up("eth0", WORKLOAD_ADDRESS);
    struct rtentry route = {.rt_flags = RTF_UP | RTF_GATEWAY};
    set_address(&route.rt_dst, "0.0.0.0", 0);
    set_address(&route.rt_genmask, "0.0.0.0", 0);
    set_address(&route.rt_gateway, WORKLOAD_GATEWAY, 0);
    control(SIOCADDRT, &route, "add the default route");
}

/* `netlink` was opened in the namespace that the card is leaving. */
static void move_card_here(int netlink, int index) {
    scoped_fd int here = must(open("/proc/self/ns/net", O_RDONLY | O_CLOEXEC), "open a namespace");
    struct {
        struct nlmsghdr header;
        struct ifinfomsg link;
        struct rtattr attribute;
        int namespace;
    } request = {
        {.nlmsg_len = sizeof request, RTM_NEWLINK, NLM_F_REQUEST | NLM_F_ACK},
        {.ifi_index = index},
        {RTA_LENGTH(sizeof here), IFLA_NET_NS_FD},
        here,
    };
    struct {
        struct nlmsghdr header;
        struct nlmsgerr result;
    } answer;
    must(send(netlink, &request, sizeof request, 0), "move eth1");
    must(recv(netlink, &answer, sizeof answer, 0), "move eth1");
    errno = -answer.result.error;
    must(answer.result.error, "move eth1");
}

static int open_listener(void) {
    struct sockaddr address;
    int on = 1, fd = must(socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0), "listen");
    set_address(&address, CONTROL_ADDRESS, CONTROL_PORT);
    must(setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on), "listen");
    must(bind(fd, &address, sizeof address), "listen");
    must(listen(fd, SOMAXCONN), "listen");
    return fd;
}

int listen_on_control_link(void) {
    scoped_fd int home = must(open("/proc/self/ns/net", O_RDONLY | O_CLOEXEC), "open a namespace");
    scoped_fd int netlink =
        must(socket(AF_NETLINK, SOCK_RAW | SOCK_CLOEXEC, NETLINK_ROUTE), "open netlink");
    int index = if_nametoindex("eth1");
    must(index - 1, "find eth1");
    must(unshare(CLONE_NEWNET), "make the control namespace");
    for (size_t i = 0; i < COUNT(control_settings); i++)
        write_setting(AT_FDCWD, control_settings[i][0], control_settings[i][1]);
    move_card_here(netlink, index);
    bring_up("eth1", CONTROL_ADDRESS);

    struct arpreq host = {.arp_ha = {ARPHRD_ETHER, CONTROL_HOST_MAC},
                          .arp_flags = ATF_PERM | ATF_COM};
    set_address(&host.arp_pa, CONTROL_HOST, 0);
    control(SIOCSARP, &host, "add the host as a neighbour");

    int listener = open_listener();
    must(setns(home, CLONE_NEWNET), "leave the control namespace");
    return listener;
}
